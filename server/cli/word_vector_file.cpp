#include "server/cli/word_vector_file.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <ranges>

#include "server/cli/matrix_file.h"

namespace gradshard::detail::cli {
namespace {

constexpr std::size_t kMaxLineBytes = 16 << 20;
constexpr std::size_t kMaxWordBytes = 4096;
constexpr std::string_view kFastTextModelMagic = "\xba\x16\x4f\x2f";

bool is_blank_character(char c) { return c == ' ' || c == '\t'; }

std::string_view trim_trailing_blanks(std::string_view text) {
  while (!text.empty() && is_blank_character(text.back())) text.remove_suffix(1);
  return text;
}

/// Removes the last field from `line`, along with the blanks before it, and returns the field.
std::string_view pop_last_field(std::string_view& line) {
  const std::string_view field(
      std::ranges::find_if(std::views::reverse(line), is_blank_character).base(), line.end());
  line = trim_trailing_blanks(line.substr(0, line.size() - field.size()));
  return field;
}

/// Returns nullopt unless all of `text` is a number in the range of `Number`.
template <class Number>
std::optional<Number> parse_exactly(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

/// A number outside the range of float32 becomes zero or infinity.
std::optional<float> parse_weight(std::string_view text) {
  if (const auto weight = parse_exactly<float>(text)) return weight;
  return parse_exactly<double>(text);
}

/// Counts the numbers at the end of `line`, except for its first field.
std::int64_t count_trailing_numbers(std::string_view line) {
  std::int64_t number_count = 0;
  while (parse_weight(pop_last_field(line)) && !line.empty()) ++number_count;
  return number_count;
}

/// `bytes` start at the first row.
bool has_binary_rows(std::string_view bytes, std::int64_t column_count) {
  const std::string_view first_line = bytes.substr(0, bytes.find_first_of("\r\n"));
  if (count_trailing_numbers(trim_trailing_blanks(first_line)) >= column_count) return false;
  const auto is_control = [](unsigned char c) { return c < ' ' && (c < '\t' || c > '\r'); };
  const auto is_non_ascii = [](unsigned char c) { return c >= 0x80; };
  return std::ranges::any_of(bytes, is_control) ||
         std::ranges::any_of(bytes.substr(bytes.find(' ') + 1, 4 * column_count), is_non_ascii);
}

}  // namespace

WordVectorFile::WordVectorFile(const Path& path) : path_(path), lines_(path, kMaxLineBytes) {
  const std::optional<std::int64_t> declared_row_count = detect_format();
  std::string& words = contents.words.emplace();
  bool are_all_words_numbers = true;
  for (seek_to_first_row(); const auto word = read_row({}); ++contents.row_count) {
    are_all_words_numbers = are_all_words_numbers && parse_weight(*word);
    words.append(*word) += '\n';
  }
  if (declared_row_count.value_or(contents.row_count) != contents.row_count) {
    throw_file_error(path, "the first line declares {} words, but the file has {}",
                     *declared_row_count, contents.row_count);
  }
  if (!has_header_ && are_all_words_numbers) {
    throw_file_error(path,
                     "the first column is ambiguous, because it has only numbers; if they are "
                     "words, add the first line '{} {}', and otherwise save the matrix as .npy",
                     contents.row_count, contents.column_count);
  }
  seek_to_first_row();
}

std::optional<std::int64_t> WordVectorFile::detect_format() {
  const std::string_view prefix = lines_.get_file().peek_bytes(kMatrixPrefixBytes);
  if (is_matrix_file_prefix(prefix))
    throw_file_error(path_, "a .npy or safetensors file must be extracted before it is imported");
  if (prefix.starts_with(kFastTextModelMagic))
    throw_file_error(path_, "the file is a fastText model; import its .vec file instead");

  const std::string_view line = read_nonblank_line().value_or("");
  std::string_view remainder = line;
  const auto column_count = parse_exactly<std::int32_t>(pop_last_field(remainder));
  const auto row_count = parse_exactly<std::int64_t>(pop_last_field(remainder));
  has_header_ = row_count && column_count && remainder.empty();
  contents.column_count = has_header_ ? *column_count : count_trailing_numbers(line);
  if (contents.column_count <= 0) {
    throw_file_error(
        path_,
        "the file is neither a .npy file, a safetensors file nor word vectors: "
        "expected a word and numbers, separated by spaces, but it starts with '{:.40}'",
        line);
  }
  if (!has_header_) return std::nullopt;
  is_binary_ = has_binary_rows(lines_.get_file().peek_bytes(kMaxLineBytes), *column_count);
  return row_count;
}

void WordVectorFile::seek_to_first_row() {
  lines_.rewind_file();
  if (has_header_) read_nonblank_line();
  next_row_index_ = 0;
}

std::optional<std::string_view> WordVectorFile::read_nonblank_line() {
  while (const auto line = lines_.read_line()) {
    if (const std::string_view text = trim_trailing_blanks(*line); !text.empty()) return text;
  }
  return std::nullopt;
}

void WordVectorFile::read_next_rows(const Tensor& out) {
  const std::span elements(out.mutable_data<float>(), out.numel());
  for (std::int64_t i = 0; i < out.size(0); ++i) {
    if (!read_row(elements.subspan(i * contents.column_count, contents.column_count)))
      throw_file_error(path_, "the file was truncated while it was imported");
  }
}

std::optional<std::string_view> WordVectorFile::read_row(std::span<float> vector) {
  const auto word = is_binary_ ? read_binary_row(vector) : read_text_row(vector);
  ++next_row_index_;
  return word;
}

// The line is parsed from its end, because some of GloVe's words contain spaces.
std::optional<std::string_view> WordVectorFile::read_text_row(std::span<float> vector) {
  const std::optional<std::string_view> line = read_nonblank_line();
  if (!line) return std::nullopt;
  std::string_view word = *line;
  for (std::int64_t column = contents.column_count - 1; column >= 0 && !word.empty(); --column) {
    const std::string_view field = pop_last_field(word);
    if (vector.empty()) continue;
    const std::optional<float> weight = parse_weight(field);
    if (!weight) lines_.throw_line_error(fmt::format("expected a number, got '{:.40}'", field));
    vector[column] = *weight;
  }
  while (!word.empty() && is_blank_character(word.front())) word.remove_prefix(1);
  if (word.empty() || count_trailing_numbers(word) > 0) {
    lines_.throw_line_error(
        fmt::format("expected a word and {} numbers, but {} numbers follow "
                    "the first field",
                    contents.column_count, count_trailing_numbers(*line)));
  }
  return word;
}

std::optional<std::string_view> WordVectorFile::read_binary_row(std::span<float> vector) {
  input::InputFile& file = lines_.get_file();
  if (file.peek_bytes(1).starts_with('\n')) file.consume_bytes(1);  // gensim omits it.
  const std::size_t vector_bytes = 4 * contents.column_count;
  const std::string_view bytes = file.peek_bytes(kMaxWordBytes + vector_bytes);
  if (bytes.empty()) return std::nullopt;
  const std::string_view word = bytes.substr(0, bytes.find_first_of(std::string_view(" \n\0", 3)));
  const std::size_t row_bytes = word.size() + 1 + vector_bytes;
  if (word.size() >= kMaxWordBytes || row_bytes > bytes.size() || bytes[word.size()] != ' ') {
    throw_file_error(
        path_, "row {} is truncated or corrupt: expected a word, a space and {} float32 values",
        next_row_index_, contents.column_count);
  }
  if (!vector.empty()) std::memcpy(vector.data(), &bytes[word.size() + 1], vector_bytes);
  file.consume_bytes(row_bytes);
  return word;
}

}  // namespace gradshard::detail::cli
