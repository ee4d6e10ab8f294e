#include "input/input_file.h"

#include <archive.h>
#include <archive_entry.h>
#include <fmt/format.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace input {
namespace {

constexpr std::size_t kBlockBytes = 1 << 17;

/// macOS adds such files to the archives that it creates.
bool is_finder_metadata(const std::filesystem::path& member_path) {
  const std::string name = member_path.filename();
  return name.starts_with("._") || name == ".DS_Store";
}

}  // namespace

/// libarchive reads through zlib, because its own gzip filter does not verify the checksum. zlib
/// passes all other formats through.
class InputFile::Decoder {
 public:
  explicit Decoder(std::string path) : path_(std::move(path)) {
    if (!file_) throw std::system_error(errno, std::generic_category(), "cannot open " + path_);
    for (const auto enable : {archive_read_support_filter_bzip2, archive_read_support_filter_xz,
                              archive_read_support_filter_zstd, archive_read_support_format_empty,
                              archive_read_support_format_raw, archive_read_support_format_tar,
                              archive_read_support_format_zip_streamable}) {
      enable(archive_.get());
    }
    check_status(archive_read_open(archive_.get(), this, nullptr, read_block, nullptr));
    member_name_ = find_next_member();
  }

  /// Returns 0 at the end of the file.
  std::size_t read_bytes(char* destination, std::size_t max_bytes) {
    if (!member_name_) return 0;
    const la_ssize_t byte_count = archive_read_data(archive_.get(), destination, max_bytes);
    check_status(byte_count);
    if (byte_count > 0) return byte_count;
    if (const auto other_name = find_next_member()) {
      throw std::runtime_error(fmt::format(
          "cannot read {}: expected an archive of one file, but it has '{}' and '{}'; extract one",
          path_, *member_name_, *other_name));
    }
    // A tar archive ends before the checksum of its gzip stream.
    for (const void* block = nullptr; read_block(archive_.get(), this, &block) > 0;) continue;
    check_status(ARCHIVE_OK);
    member_name_.reset();
    return 0;
  }

 private:
  static la_ssize_t read_block(archive* /*archive*/, void* decoder, const void** block) {
    Decoder& self = *static_cast<Decoder*>(decoder);
    *block = self.block_.data();
    return gzread(self.file_.get(), self.block_.data(), kBlockBytes);
  }

  void check_status(la_ssize_t archive_status) const {
    int zlib_status = Z_OK;
    const char* zlib_message = gzerror(file_.get(), &zlib_status);  // Starts with the path.
    if (zlib_status != Z_OK) throw std::runtime_error(fmt::format("cannot read {}", zlib_message));
    if (archive_status >= 0) return;
    const char* message = archive_error_string(archive_.get());
    throw std::runtime_error(fmt::format("cannot read {}: {}", path_,
                                         message != nullptr ? message : "corrupt or truncated"));
  }

  std::optional<std::string> find_next_member() {
    for (archive_entry* entry = nullptr;;) {
      const int status = archive_read_next_header(archive_.get(), &entry);
      // A warning is about metadata, such as a name that the locale cannot represent.
      check_status(status == ARCHIVE_WARN ? ARCHIVE_OK : status);
      if (status == ARCHIVE_EOF) return std::nullopt;
      const char* name = archive_entry_pathname(entry);
      if (name == nullptr) name = "?";
      if (archive_entry_filetype(entry) == AE_IFREG && !is_finder_metadata(name)) return name;
    }
  }

  std::string path_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_{gzopen(path_.c_str(), "rb"), gzclose};
  std::array<char, kBlockBytes> block_{};
  std::optional<std::string> member_name_;  ///< Empty after the end of the file.
};

InputFile::InputFile(std::string path)
    : path_(std::move(path)), decoder_(std::make_unique<Decoder>(path_)) {}
InputFile::InputFile(InputFile&& other) noexcept = default;
InputFile& InputFile::operator=(InputFile&& other) noexcept = default;
InputFile::~InputFile() = default;

std::string_view InputFile::peek_bytes(std::size_t min_bytes) {
  while (buffer_.size() - offset_ < min_bytes) {
    buffer_.erase(0, std::exchange(offset_, 0));
    const std::size_t old_size = buffer_.size();
    buffer_.resize(old_size + kBlockBytes);
    buffer_.resize(old_size + decoder_->read_bytes(&buffer_[old_size], kBlockBytes));
    if (buffer_.size() == old_size) break;
  }
  return std::string_view(buffer_).substr(offset_);
}

}  // namespace input
