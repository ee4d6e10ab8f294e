#pragma once

#include <gradshard/tensor.h>

#include <filesystem>
#include <span>
#include <string>

namespace word2vec {

/// One contiguous row per word, in host memory.
struct WordVectors {
  std::span<const std::string> words;
  gradshard::Tensor rows;
};

/// Throws if `write_vectors` would be unable to open `path`.
void check_writable(const std::filesystem::path& path);

/// Writes the word2vec text format. Replaces an existing file atomically.
void write_vectors(const WordVectors& vectors, const std::filesystem::path& path);

/// Prints the nearest neighbors of a few words, by cosine similarity.
void print_nearest_neighbors(const WordVectors& vectors);

}  // namespace word2vec
