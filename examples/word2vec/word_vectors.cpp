#include "word_vectors.h"

#include <fmt/compile.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <oneapi/tbb/parallel_for.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <numeric>
#include <ranges>
#include <system_error>
#include <vector>

namespace word2vec {
namespace {

namespace fs = std::filesystem;

std::span<const float> get_row(const WordVectors& vectors, std::size_t word) {
  const auto dim = static_cast<std::size_t>(vectors.rows.size(1));
  return {vectors.rows.data<float>() + word * dim, dim};
}

/// Returns `path` itself for a device or a pipe, which a rename must not replace.
fs::path get_temporary_path(const fs::path& path) {
  if (fs::exists(path) && !fs::is_regular_file(path)) return path;
  return fs::weakly_canonical(path) += ".partial";
}

void check_stream(const std::ofstream& file, const fs::path& path) {
  if (!file)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

std::vector<std::size_t> find_nearest_neighbors(const WordVectors& vectors, std::size_t word,
                                                std::ptrdiff_t neighbor_count) {
  const auto dot = [&](std::size_t left, std::size_t right) {
    const auto row = get_row(vectors, left);
    return std::transform_reduce(row.begin(), row.end(), get_row(vectors, right).begin(), 0.F);
  };
  std::vector<float> similarities(vectors.words.size());
  for (std::size_t other = 0; other < similarities.size(); ++other)
    similarities[other] = dot(word, other) / (std::sqrt(dot(other, other)) + 1e-20F);
  std::vector<std::size_t> candidates(similarities.size());
  std::ranges::iota(candidates, 0);
  std::erase(candidates, word);
  const auto end = candidates.begin() + std::min(neighbor_count, std::ssize(candidates));
  std::ranges::partial_sort(candidates, end, std::greater(),
                            [&](auto other) { return similarities[other]; });
  return {candidates.begin(), end};
}

}  // namespace

void check_writable(const fs::path& path) {
  const fs::path temporary_path = get_temporary_path(path);
  if (temporary_path == path && !fs::is_directory(path)) return;
  check_stream(std::ofstream(temporary_path), path);
  fs::remove(temporary_path);
}

void write_vectors(const WordVectors& vectors, const fs::path& path) {
  constexpr std::size_t kLinesPerChunk = 4096;
  const fs::path temporary_path = get_temporary_path(path);
  std::ofstream file(temporary_path);
  file << vectors.words.size() << ' ' << vectors.rows.size(1) << '\n';
  std::vector<fmt::memory_buffer> lines(kLinesPerChunk);
  for (std::size_t first_id = 0; first_id < vectors.words.size() && file;
       first_id += kLinesPerChunk) {
    lines.resize(std::min(kLinesPerChunk, vectors.words.size() - first_id));
    tbb::parallel_for(std::size_t{0}, lines.size(), [&](std::size_t i) {
      lines[i].clear();
      lines[i].append(vectors.words[first_id + i]);
      for (const float value : get_row(vectors, first_id + i))
        fmt::format_to(fmt::appender(lines[i]), FMT_COMPILE(" {}"), value);
      lines[i].push_back('\n');
    });
    for (const auto& line : lines) file.write(line.data(), std::ssize(line));
  }
  file.close();
  check_stream(file, path);
  if (temporary_path != path) fs::rename(temporary_path, fs::weakly_canonical(path));
}

void print_nearest_neighbors(const WordVectors& vectors) {
  constexpr int kNeighborCount = 6;
  const std::span<const std::string> words = vectors.words;
  std::vector<std::size_t> query_ids;
  for (const char* word : {"king", "water", "red", "music", "three"}) {
    const auto found = std::ranges::find(words, word);
    if (found != words.end()) query_ids.push_back(found - words.begin());
  }
  if (query_ids.empty()) query_ids = {words.size() / 100, words.size() / 2};

  for (const std::size_t word : query_ids) {
    const auto neighbors = find_nearest_neighbors(vectors, word, kNeighborCount) |
                           std::views::transform([&](auto id) { return words[id]; });
    fmt::print("{}: {}\n", words[word], fmt::join(neighbors, ", "));
  }
}

}  // namespace word2vec
