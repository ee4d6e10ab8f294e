#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <random>

namespace gradshard::simulation {

using Duration = std::chrono::microseconds;

/// Avoids the standard distributions, whose results may differ between library versions.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t draw_bits() { return engine_(); }
  bool draw_bool(double probability) {
    return static_cast<double>(draw_bits() >> 11) * 0x1p-53 < probability;
  }
  /// Includes both `min` and `max`.
  int draw_int(int min, int max) { return min + static_cast<int>(draw_bits() % (max - min + 1)); }
  int draw_index(std::size_t size) { return static_cast<int>(draw_bits() % size); }
  template <class T>
  T draw_from(std::initializer_list<T> choices) {
    return choices.begin()[draw_index(choices.size())];
  }
  /// From 1 microsecond to `max`, with most of the probability on short durations.
  Duration draw_duration(Duration max) {
    const std::uint64_t limit = max.count() >> draw_int(0, 7);
    return Duration(1 + (limit > 0 ? draw_bits() % limit : 0));
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace gradshard::simulation
