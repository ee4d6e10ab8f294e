// Ragged tensors as text.

#include <fmt/format.h>
#include <gradshard/printing.h>
#include <gradshard/ragged_tensor.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "core/base/dtypes.h"
#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"

namespace gradshard {

using namespace detail;

namespace {

constexpr std::string_view kWhitespace = " \t\r\n";
constexpr std::string_view kDelimiters = " \t\r\n,[]";

bool is_integer(std::string_view token) {
  return token.find_first_not_of("+-0123456789") == std::string_view::npos;
}

/// Parses the list structure of a text, and keeps its numbers as tokens.
class ListParser {
 public:
  explicit ListParser(std::string_view text) : text_(text) {
    for (std::size_t next = 0;
         (next = text.find_first_not_of(kWhitespace, next)) != std::string_view::npos;) {
      const std::size_t end = std::max(next + 1, text.find_first_of(kDelimiters, next));
      const std::string_view token = text.substr(next, end - next);
      parse_token(token);
      next += token.size();
    }
    const std::string_view end = text.substr(text.size());
    if (!is_finished_) throw_parse_error(end, depth_ == 0 ? "expected '['" : "expected ']'");
    if (!number_tokens_.empty() && number_depth_ < max_depth_) {
      throw_parse_error(number_tokens_.front(),
                        "expected a list, like the other items at this depth");
    }
  }

  const std::vector<std::string_view>& get_number_tokens() const { return number_tokens_; }

  std::vector<Tensor> make_row_splits(Device device) const {
    std::vector<Tensor> splits;
    for (int axis = 1; axis < std::max(2, max_depth_); ++axis)
      splits.push_back(Tensor(axes_[axis].splits).to(device));
    return splits;
  }

  [[noreturn]] void throw_parse_error(std::string_view token, std::string_view reason) const {
    constexpr std::size_t kMaxQuotedBytes = 40;
    const std::string quoted_token =
        token.empty() ? "the end" : fmt::format("{:?}", token.substr(0, kMaxQuotedBytes));
    throw_error("ragged text: {} at position {}: {}", quoted_token, token.data() - text_.data(),
                reason);
  }

 private:
  struct Axis {
    std::int64_t item_count = 0;
    std::vector<std::int64_t> splits{0};
  };

  void parse_token(std::string_view token) {
    if (is_finished_) throw_parse_error(token, "the outermost list has ended");
    if (depth_ == 0 && token != "[") throw_parse_error(token, "expected '['");
    const bool follows_item = std::exchange(follows_item_, token != "," && token != "[");
    if (token == ",") {
      if (!follows_item) throw_parse_error(token, "expected an item");
    } else if (token == "]") {
      --depth_;
      axes_[depth_].splits.push_back(axes_[depth_].item_count);
      is_finished_ = depth_ == 0;
    } else if (token == "[") {
      if (depth_ == RaggedTensor::kMaxAxes)
        throw_parse_error(token, fmt::format("lists nest at most {} deep", depth_));
      if (depth_ > 0) ++axes_[depth_ - 1].item_count;
      max_depth_ = std::max(max_depth_, ++depth_);
    } else {
      parse_number_token(token);
    }
  }

  void parse_number_token(std::string_view token) {
    if (depth_ < 2)
      throw_parse_error(token, "expected a list: a ragged tensor has at least 2 axes");
    if (number_tokens_.empty()) number_depth_ = depth_;
    if (depth_ != number_depth_)
      throw_parse_error(token, "all numbers must have the same nesting depth");
    ++axes_[depth_ - 1].item_count;
    number_tokens_.push_back(token);
  }

  std::string_view text_;
  std::array<Axis, RaggedTensor::kMaxAxes> axes_;
  std::vector<std::string_view> number_tokens_;
  int depth_ = 0;
  int max_depth_ = 0;
  int number_depth_ = 0;
  bool follows_item_ = false;
  bool is_finished_ = false;
};

/// `dispatch_value_type` passes integer types as unsigned.
template <class T>
using Signed = std::conditional_t<std::is_floating_point_v<T>, std::type_identity<T>,
                                  std::make_signed<T>>::type;

template <class T>
Tensor parse_numbers(const ListParser& parser) {
  std::vector<T> values;
  values.reserve(parser.get_number_tokens().size());
  for (const std::string_view token : parser.get_number_tokens()) {
    const bool has_plus = token.starts_with('+') && !token.starts_with("+-");
    const auto [end, error] =
        std::from_chars(token.begin() + (has_plus ? 1 : 0), token.end(), values.emplace_back());
    if (error == std::errc::result_out_of_range) {
      parser.throw_parse_error(token, fmt::format("out of range for {}", to_string(dtype_of<T>())));
    }
    if (error != std::errc() || end != token.end()) {
      parser.throw_parse_error(token, fmt::format("not a valid {}", to_string(dtype_of<T>())));
    }
  }
  return values;
}

/// Appends items `first` up to `end` of `axis` as one list. `tensor` must be on the host.
void write_list(std::string& text, const RaggedTensor& tensor, int axis, std::int64_t first,
                std::int64_t end) {
  text += '[';
  for (std::int64_t item = first; item < end; ++item) {
    if (item > first) text += ' ';
    if (axis + 1 < tensor.num_axes()) {
      const auto* splits = tensor.row_splits(axis + 1).data<std::int32_t>();
      write_list(text, tensor, axis + 1, splits[item], splits[item + 1]);
      continue;
    }
    dispatch_value_type(tensor.dtype(), [&]<class T>(T) {
      const std::string number = fmt::format("{}", tensor.values().data<Signed<T>>()[item]);
      text += std::is_floating_point_v<T> && is_integer(number) ? number + ".0" : number;
    });
  }
  text += ']';
}

}  // namespace

RaggedTensor RaggedTensor::parse(std::string_view text, std::optional<DType> dtype, Device device) {
  if (dtype) detail::check_numeric_dtype("RaggedTensor", Tensor::empty({0}, *dtype));
  const ListParser parser(text);
  if (!dtype)
    dtype =
        std::ranges::all_of(parser.get_number_tokens(), is_integer) ? DType::int32 : DType::float32;
  Tensor values;
  dispatch_value_type(*dtype, [&]<class T>(T) { values = parse_numbers<Signed<T>>(parser); });
  return {parser.make_row_splits(device), values.to(device)};
}

std::string to_string(const RaggedTensor& tensor) {
  std::string text;
  write_list(text, tensor.to(Device::cpu()), 0, 0, tensor.dim0());
  return text;
}

}  // namespace gradshard
