#include "corpus.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <deque>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "../job_records.h"
#include "input/input_file.h"
#include "unicode.h"

namespace word2vec {
namespace {

constexpr std::size_t kMaxTokenBytes = 1 << 20;

/// Maps ASCII letters to lowercase and separators to a space. Keeps NUL and non-ASCII bytes.
constexpr std::array<char, 256> kAsciiFoldTable = [] {
  std::array<char, 256> folded{};
  for (int c = 0; c < 256; ++c) {
    const bool is_word_character =
        (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_' || c == 0;
    folded[c] = is_word_character || c >= 0x80 ? static_cast<char>(c) : ' ';
    if (c >= 'A' && c <= 'Z') folded[c] = static_cast<char>(c - 'A' + 'a');
  }
  return folded;
}();

bool is_ascii_text(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char c) { return c > 0 && c < 0x80; });
}

/// Counts words, and assigns ids in order of first occurrence.
class WordCounter {
 public:
  /// `token` must be folded by `kAsciiFoldTable` and contain no spaces.
  void add_token(std::string_view token) {
    if (is_ascii_text(token)) return add_word(token);
    if (const auto normalized = normalize_token(token)) {
      for_each_token(*normalized, [this](std::string_view word) { add_word(word); });
    } else if (corpus_.invalid_word_count++ == 0) {
      first_invalid_position_ = std::ssize(corpus_.text) + 1;
    }
  }

  template <class Visit>
  static void for_each_token(std::string_view text, const Visit& visit) {
    for (const char *next = text.data(), *end = next + text.size(); next != end;) {
      const char* first = std::find_if(next, end, [](char c) { return c != ' '; });
      next = std::find(first, end, ' ');
      if (first != next) visit(std::string_view(first, next));
    }
  }

  Corpus build_corpus(const std::string& path, std::int64_t min_count) && {
    // Real corpora have a few invalid bytes. More indicate another encoding or a binary file.
    constexpr std::int64_t kMinWordsPerInvalidWord = 100'000;
    if (corpus_.invalid_word_count * kMinWordsPerInvalidWord > std::ssize(corpus_.text)) {
      throw std::runtime_error(fmt::format(
          "{} is not UTF-8 text: word {} and {} more contain invalid bytes; convert it with iconv",
          path, first_invalid_position_, corpus_.invalid_word_count - 1));
    }
    const std::vector<std::int32_t> merged_ids = merge_spellings();
    std::vector<std::int32_t> ids_by_frequency(words_.size());
    std::ranges::iota(ids_by_frequency, 0);
    std::erase_if(ids_by_frequency, [&](std::int32_t word) { return counts_[word] < min_count; });
    std::ranges::sort(ids_by_frequency, {},
                      [&](auto word) { return std::pair(-counts_[word], word); });
    if (ids_by_frequency.size() < 2) {
      throw std::runtime_error(
          fmt::format("{} has fewer than two words that occur {} times or more; see --min-count",
                      path, min_count));
    }

    std::vector<std::int32_t> new_ids(words_.size(), -1);
    for (const std::int32_t word : ids_by_frequency) {
      new_ids[word] = static_cast<std::int32_t>(corpus_.words.size());
      corpus_.words.push_back(words_[word]);
      corpus_.counts.push_back(counts_[word]);
    }
    for (std::int32_t& word : corpus_.text) word = new_ids[merged_ids[word]];
    std::erase(corpus_.text, -1);
    return std::move(corpus_);
  }

 private:
  /// Merges the words that have the same folded form into the first, which gets their total count
  /// and their most frequent spelling. Returns the merged id of each word.
  std::vector<std::int32_t> merge_spellings() {
    std::vector<std::int32_t> merged_ids(words_.size());
    std::ranges::iota(merged_ids, 0);
    boost::unordered_flat_map<std::string, std::vector<std::int32_t>> ids_by_folded_word;
    for (const std::int32_t word : merged_ids) {
      if (is_ascii_text(words_[word])) continue;
      std::string folded = fold_word(words_[word]);
      if (folded != words_[word]) ids_by_folded_word[std::move(folded)].push_back(word);
    }
    for (auto& [folded, ids] : ids_by_folded_word) {
      if (const auto entry = word_ids_.find(folded); entry != word_ids_.end())
        ids.push_back(entry->second);
    }
    word_ids_.clear();  // Its keys refer to `words_`.
    for (auto& [folded, ids] : ids_by_folded_word) {
      std::ranges::sort(ids);
      words_[ids.front()] = words_[std::ranges::max(ids, {}, [&](auto id) { return counts_[id]; })];
      for (const std::int32_t word : std::span(ids).subspan(1)) {
        counts_[ids.front()] += std::exchange(counts_[word], 0);
        merged_ids[word] = ids.front();
      }
    }
    return merged_ids;
  }

  void add_word(std::string_view word) {
    auto entry = word_ids_.find(word);
    if (entry == word_ids_.end()) {
      entry = word_ids_.emplace(words_.emplace_back(word), counts_.size()).first;
      counts_.push_back(0);
    }
    ++counts_[entry->second];
    corpus_.text.push_back(entry->second);
  }

  std::deque<std::string> words_;
  boost::unordered_flat_map<std::string_view, std::int32_t> word_ids_;
  std::vector<std::int64_t> counts_;
  std::int64_t first_invalid_position_ = 0;
  Corpus corpus_;
};

}  // namespace

Corpus read_corpus(const std::string& path, std::int64_t min_count) {
  input::InputFile file(path);
  WordCounter counter;
  for (std::string text;;) {  // It starts with the incomplete token of the previous chunk.
    const std::string_view chunk = file.peek_bytes(1);
    std::ranges::transform(chunk, text.insert(text.end(), chunk.size(), ' '),
                           [](unsigned char c) { return kAsciiFoldTable[c]; });
    file.consume_bytes(chunk.size());
    const std::size_t complete_bytes = chunk.empty() ? text.size() : text.rfind(' ') + 1;
    WordCounter::for_each_token(std::string_view(text).substr(0, complete_bytes),
                                [&](auto token) { counter.add_token(token); });
    if (chunk.empty()) return std::move(counter).build_corpus(path, min_count);

    if (text.erase(0, complete_bytes).size() > kMaxTokenBytes) {
      throw std::runtime_error(
          fmt::format("{} has over {} bytes without a space", path, kMaxTokenBytes));
    }
  }
}

std::string describe_text(const Corpus& corpus) {
  return fmt::format("{} words with CRC {:08x}", corpus.text.size(),
                     examples::compute_crc(corpus.text));
}

std::string describe_vocabulary(const Corpus& corpus) {
  std::uint32_t crc = 0;
  for (const std::string& word : corpus.words) crc = examples::compute_crc(word + ' ', crc);
  return fmt::format("{} distinct words with CRC {:08x}", corpus.words.size(), crc);
}

}  // namespace word2vec
