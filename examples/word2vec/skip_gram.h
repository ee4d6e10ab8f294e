#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>

#ifdef __CUDACC__
#define WORD2VEC_HOST_DEVICE __host__ __device__
#else
#define WORD2VEC_HOST_DEVICE
#endif

// The model's arithmetic, for the CPU and the GPU.
//
// A batch consists of text segments, and each of its words is the center of one window. The input
// rows of the context words are trained to distinguish the center's output row from those of a few
// negative samples. A window's words share the negatives, and each input row is looked up once.

namespace word2vec {

inline constexpr int kWindowRadius = 5;
inline constexpr int kNegativeCount = 5;
inline constexpr int kTargetCount = 1 + kNegativeCount;
/// Includes one padding slot, so that the SIMD width divides kPairsPerWindow.
inline constexpr int kWindowSlotCount = 2 * kWindowRadius + 2;
inline constexpr int kPairsPerWindow = kWindowSlotCount * kTargetCount;

/// `Lanes` is float or, on the CPU if `dim` is a multiple of 8, a GCC vector of 8 floats.
template <class Lanes>
inline constexpr std::ptrdiff_t kLaneCount = std::is_same_v<Lanes, float> ? 1 : 8;

template <class Lanes>
WORD2VEC_HOST_DEVICE Lanes load_lanes(const float* address) {
  Lanes lanes;
  memcpy(&lanes, address, sizeof lanes);
  return lanes;
}

template <class Lanes>
WORD2VEC_HOST_DEVICE void store_lanes(float* address, const Lanes& lanes) {
  memcpy(address, &lanes, sizeof lanes);
}

template <class Lanes>
WORD2VEC_HOST_DEVICE float sum_lanes(const Lanes& v) {
  if constexpr (kLaneCount<Lanes> == 1) {
    return v;
  } else {
    const Lanes halves = v + Lanes{v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]};
    return (halves[0] + halves[2]) + (halves[1] + halves[3]);
  }
}

/// The logistic function, to about six digits, in operations that vectorise.
WORD2VEC_HOST_DEVICE inline float sigmoid(float x) {
  // exp(-x) = 2^exponent * exp(r), where |r| <= ln(2) / 2.
  const float lower_clamped = x < -30 ? -30 : x;
  const float power = (lower_clamped < 30 ? -lower_clamped : -30) * std::numbers::log2e_v<float>;
  const int exponent = static_cast<int>(power + 64.5F) - 64;
  const float r = (power - static_cast<float>(exponent)) * std::numbers::ln2_v<float>;
  const float exp_r = 1 + r * (1 + r * (0.5F + r * (1.F / 6 + r * (1.F / 24 + r * (1.F / 120)))));
  return 1 / (1 + exp_r * std::bit_cast<float>((exponent + 127) << 23));
}

/// The inclusive range of batch positions that a window covers, including its center.
struct Window {
  std::int32_t first = 0;
  std::int32_t last = 0;
};

/// One batch's arrays, all on one device, and the kernels that compute them.
struct SkipGram {
  int word_count = 0;
  int dim = 0;
  const Window* windows = nullptr;
  const float* inputs = nullptr;   ///< `word_count` x `dim`
  const float* outputs = nullptr;  ///< `word_count` x kTargetCount x `dim`; target 0 is the center.
  float* errors = nullptr;         ///< `word_count` x kPairsPerWindow: prediction minus label.
  float* input_gradients = nullptr;
  float* output_gradients = nullptr;

  WORD2VEC_HOST_DEVICE bool is_in_window(int center, int word) const {
    return word != center && word >= windows[center].first && word <= windows[center].last;
  }
  /// Returns kTargetCount elements.
  WORD2VEC_HOST_DEVICE float* get_errors(int center, int word) const {
    return errors +
           (std::int64_t{center} * kWindowSlotCount + word - center + kWindowRadius) * kTargetCount;
  }
  WORD2VEC_HOST_DEVICE std::int64_t get_input_offset(int word) const {
    return std::int64_t{word} * dim;
  }
  WORD2VEC_HOST_DEVICE std::int64_t get_output_offset(int center, int target) const {
    return (std::int64_t{center} * kTargetCount + target) * dim;
  }

  /// Writes the scores of `word` against the targets of `center` to `get_errors(center, word)`.
  template <class Lanes>
  WORD2VEC_HOST_DEVICE void compute_scores(int center, int word) const {
    std::array<Lanes, kTargetCount> sums{};
    for (int column = 0; column < dim; column += kLaneCount<Lanes>) {
      const auto input = load_lanes<Lanes>(inputs + get_input_offset(word) + column);
      for (int target = 0; target < kTargetCount; ++target) {
        sums[target] +=
            input * load_lanes<Lanes>(outputs + get_output_offset(center, target) + column);
      }
    }
    for (int target = 0; target < kTargetCount; ++target) {
      get_errors(center, word)[target] = sum_lanes(sums[target]);
    }
  }

  WORD2VEC_HOST_DEVICE static float compute_error(float score, int target) {
    return sigmoid(score) - (target == 0 ? 1.F : 0.F);
  }

  template <class Lanes>
  WORD2VEC_HOST_DEVICE void compute_output_gradient(int center, int column) const {
    std::array<Lanes, kTargetCount> sums{};
    for (int word = windows[center].first; word <= windows[center].last; ++word) {
      if (word == center) continue;
      const auto input = load_lanes<Lanes>(inputs + get_input_offset(word) + column);
      for (int target = 0; target < kTargetCount; ++target) {
        sums[target] += input * get_errors(center, word)[target];
      }
    }
    for (int target = 0; target < kTargetCount; ++target) {
      store_lanes(output_gradients + get_output_offset(center, target) + column, sums[target]);
    }
  }

  /// Computes `kTileWidth` adjacent `Lanes`. Each word gathers from the windows that contain it,
  /// so no two threads write the same row.
  template <class Lanes, int kTileWidth>
  WORD2VEC_HOST_DEVICE void compute_input_gradient(int word, int column) const {
    std::array<Lanes, kTileWidth> sums{};
    const int end = word + kWindowRadius < word_count ? word + kWindowRadius + 1 : word_count;
    for (int center = word > kWindowRadius ? word - kWindowRadius : 0; center < end; ++center) {
      if (!is_in_window(center, word)) continue;
      for (int target = 0; target < kTargetCount; ++target) {
        const float* output = outputs + get_output_offset(center, target) + column;
        const float error = get_errors(center, word)[target];
        for (int i = 0; i < kTileWidth; ++i) {
          sums[i] += load_lanes<Lanes>(output + i * kLaneCount<Lanes>) * error;
        }
      }
    }
    for (int i = 0; i < kTileWidth; ++i) {
      store_lanes(input_gradients + get_input_offset(word) + column + i * kLaneCount<Lanes>,
                  sums[i]);
    }
  }
};

/// Both compute `errors` and the two gradient arrays. The GPU version uses the default stream.
void compute_gradients_on_cpu(const SkipGram& model);
void compute_gradients_on_gpu(const SkipGram& model);

}  // namespace word2vec
