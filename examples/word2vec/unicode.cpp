#include "unicode.h"

#include <utf8proc.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <stdexcept>

namespace word2vec {
namespace {

constexpr char32_t kCombiningDotAbove = 0x307;
constexpr char32_t kZeroWidthSpace = 0x200b;
constexpr char32_t kZeroWidthNonJoiner = 0x200c;
constexpr char32_t kZeroWidthJoiner = 0x200d;

const utf8proc_uint8_t* get_bytes(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

std::string compose_text(std::string_view text, int extra_options) {
  utf8proc_uint8_t* result = nullptr;
  const auto size = utf8proc_map(
      get_bytes(text), std::ssize(text), &result,
      static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE | extra_options));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(result, std::free);
  if (size < 0) throw std::runtime_error(utf8proc_errmsg(size));
  return {result, result + size};
}

/// Whether `code_point` neither separates words nor changes their spelling, like a soft hyphen.
bool is_ignored(char32_t code_point, char32_t previous) {
  // Joiners are orthographic in Arabic and the scripts after it, and typographic in Latin.
  constexpr char32_t kFirstArabicCodePoint = 0x600;
  if (code_point == kZeroWidthJoiner || code_point == kZeroWidthNonJoiner)
    return previous < kFirstArabicCodePoint;
  if (code_point == kCombiningDotAbove) return previous == 'i';  // From a capital I with a dot.
  return code_point != kZeroWidthSpace && utf8proc_get_property(code_point)->ignorable != 0;
}

bool is_word_character(char32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);  // Letters, marks, numbers.
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NO) ||
         code_point == '_' || code_point == kZeroWidthJoiner || code_point == kZeroWidthNonJoiner;
}

}  // namespace

std::optional<std::string> normalize_token(std::string_view token) {
  std::u32string code_points = U" ";
  bool has_presentation_forms = false;  // Ligatures and full-width letters.
  while (!token.empty()) {
    utf8proc_int32_t code_point = 0;
    const auto byte_count = utf8proc_iterate(get_bytes(token), std::ssize(token), &code_point);
    if (byte_count < 0 || code_point == 0) return std::nullopt;
    token.remove_prefix(byte_count);
    if (is_ignored(code_point, code_points.back())) continue;
    code_points += is_word_character(code_point) ? utf8proc_tolower(code_point) : U' ';
    has_presentation_forms |= code_points.back() >= 0xfb00 && code_points.back() <= 0xffef;
  }
  code_points += U' ';

  std::string text;
  for (std::size_t i = 1; i + 1 < code_points.size(); ++i) {
    const bool is_final_sigma =
        code_points[i] == U'\u03c3' && code_points[i - 1] != ' ' && code_points[i + 1] == ' ';
    std::array<utf8proc_uint8_t, 4> bytes{};
    const auto byte_count =
        utf8proc_encode_char(is_final_sigma ? U'\u03c2' : code_points[i], bytes.data());
    text.append(reinterpret_cast<const char*>(bytes.data()), byte_count);
  }
  return compose_text(text, has_presentation_forms ? UTF8PROC_COMPAT : 0);
}

std::string fold_word(std::string_view word) {
  // One pass is not idempotent: a compatibility mapping can produce a capital letter.
  constexpr int kOptions = UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE;
  return compose_text(compose_text(word, kOptions), kOptions);
}

}  // namespace word2vec
