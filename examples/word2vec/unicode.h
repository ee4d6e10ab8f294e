#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace word2vec {

/// Returns the words of `token` in lower case and in composed form, separated by spaces. Returns
/// nullopt if `token` is not valid UTF-8.
std::optional<std::string> normalize_token(std::string_view token);

/// Returns Unicode's NFKC_Casefold of `word`, which is equal for all of a word's spellings.
std::string fold_word(std::string_view word);

}  // namespace word2vec
