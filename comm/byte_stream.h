#pragma once

#include <gradshard/tensor.h>

#include <string_view>

namespace gradshard::detail {

/// An ordered, non-blocking byte stream to one peer. Tensors must be contiguous and on the host.
/// The stream holds each until its transfer has completed.
class ByteStream {
 public:
  ByteStream() = default;
  ByteStream(const ByteStream&) = delete;
  ByteStream& operator=(const ByteStream&) = delete;
  virtual ~ByteStream() = default;

  virtual void send(const Tensor& data) = 0;
  virtual void receive(const Tensor& buffer) = 0;
  virtual bool is_sending() const = 0;
  virtual bool is_receiving() const = 0;
};

/// Reads from memory, and stays in `is_receiving` after the last byte. Discards what is sent.
class MemoryByteStream final : public ByteStream {
 public:
  explicit MemoryByteStream(std::string_view bytes) : unread_(bytes) {}

  void send(const Tensor& /*data*/) override {}
  void receive(const Tensor& buffer) override {
    is_exhausted_ |= buffer.bytes() > std::ssize(unread_);
    if (is_exhausted_) return;
    unread_.copy(static_cast<char*>(buffer.mutable_raw()), buffer.bytes());
    unread_.remove_prefix(buffer.bytes());
  }
  bool is_sending() const override { return false; }
  bool is_receiving() const override { return is_exhausted_; }

 private:
  std::string_view unread_;
  bool is_exhausted_ = false;
};

}  // namespace gradshard::detail
