#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace word2vec {

struct Corpus {
  /// The vocabulary in descending order of frequency, and each word's occurrence count.
  std::vector<std::string> words;
  std::vector<std::int64_t> counts;
  /// The text, as indices into `words`, without the rare words.
  std::vector<std::int32_t> text;
  /// Words skipped because they are not valid UTF-8.
  std::int64_t invalid_word_count = 0;
};

/// Reads plain or compressed UTF-8 text. A word is a lowercased sequence of letters, digits and
/// underscores. Drops words that occur fewer than `min_count` times.
Corpus read_corpus(const std::string& path, std::int64_t min_count);

// Checkpoints and services store these descriptions. Never change their format.

/// Identifies the sequence of word indices.
std::string describe_text(const Corpus& corpus);
/// Identifies the word that each index stands for.
std::string describe_vocabulary(const Corpus& corpus);

}  // namespace word2vec
