#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/square_sum.cuh"
#include "core/kernels/cuda/sum.cuh"

namespace gradshard::detail::gpu {
namespace {

/// One thread's part in the update of one row. Its four columns stay in registers. Only a row of
/// more than kMaxBlockRowDim columns has others, which it sums again for each pass.
///
/// With `kIsPlainTable`, the weights are float32 and have no moments, and the wire type is float32.
template <class Variant, bool kIsPlainTable>
class RowUpdater {
  using RowGroup = Variant::RowGroup;
  static constexpr bool kIsAligned = Variant::kIsAligned;

 public:
  // An aborted NCCL transfer leaves arbitrary ids, so the slot is checked too.
  __device__ RowUpdater(const UpdateKernelArgs& args, const OptimizerCoefficients& coefficients,
                        const RowGroup& group, const TermList& list, std::int64_t id)
      : args_(args),
        coefficients_(coefficients),
        group_(group),
        list_(list),
        id_(id),
        dim_(static_cast<int>(args.input.dim)),
        slot_(args.table.placement.get_slot(id)),
        is_active_(is_index_in_range(slot_, args.table.slot_count) && id != args.table.padding_id),
        row_(args.table.rows + slot_ * get_row_word_count(get_optimizer_kind(), get_dtype(), dim_)),
        scale_(args.scale),
        learning_rate_(coefficients.learning_rate) {}

  /// Returns false, having written nothing, if the row would not be finite.
  __device__ bool apply_gradient() {
    const int first = group_.get_first_column();
    const bool is_rowwise = args_.table.optimizer_kind == OptimizerKind::rowwise_adagrad;
    const StoredElements stored = is_active_ ? load_elements(first) : StoredElements{};
    RowwiseStep rowwise{is_rowwise && is_active_ ? args_.table.accumulators[slot_] : 0,
                        learning_rate_};
    const Quad<float> gradient = sum_gradient(first);
    __syncwarp();

    if (coefficients_.clip_norm > 0)
      scale_ = clip_gradient_scale(coefficients_, scale_, sum_squares<double>(gradient, 1));
    if (is_rowwise) {
      rowwise = compute_rowwise_step(coefficients_, rowwise.accumulator,
                                     sum_squares<float>(gradient, scale_), dim_);
      learning_rate_ = rowwise.learning_rate;
    }

    bool stays_finite = is_finite(rowwise.accumulator);
    const Elements next = update_elements(stored, gradient, first, stays_finite);
    const auto update_columns = [&](int column) {
      return update_elements(load_elements(column), sum_gradient(column), column, stays_finite);
    };
    for_each_remaining_column(update_columns);
    group_.synchronize();  // Every lane has read the accumulator.
    if (group_.count_lanes(!stays_finite) > 0 || !is_active_) return !is_active_;

    store_elements(first, next);
    for_each_remaining_column([&](int column) { store_elements(column, update_columns(column)); });
    if (is_rowwise && group_.is_leader()) args_.table.accumulators[slot_] = rowwise.accumulator;
    return true;
  }

 private:
  template <class Weights>
  struct BasicElements {
    Weights weights;
    Quad<float> first_moment;
    Quad<float> second_moment;
  };
  using StoredElements = BasicElements<RawQuad<kIsAligned>>;
  using Elements = BasicElements<Quad<float>>;

  // Row-wise Adagrad's arithmetic for one weight is SGD's.
  __device__ OptimizerKind get_optimizer_kind() const {
    return kIsPlainTable ? OptimizerKind::sgd : args_.table.optimizer_kind;
  }
  __device__ DType get_dtype() const { return kIsPlainTable ? DType::float32 : args_.table.dtype; }
  __device__ int count_moments() const { return get_moment_count(get_optimizer_kind()); }
  __device__ float* get_moment(int index) const {
    return row_ + get_weight_word_count(get_dtype(), dim_) + index * dim_;
  }

  /// All lanes of an active group make the same number of calls, some with a column past the end.
  template <class Body>
  __device__ void for_each_remaining_column(const Body& body) const {
    if (!Variant::kLoopsOverColumns || !is_active_) return;
    const int stride = group_.get_column_stride();
#pragma unroll 1
    for (int offset = stride; offset < dim_; offset += stride)
      body(offset + group_.get_first_column());
  }

  __device__ Quad<float> sum_gradient(int column) const {
    if (!is_active_) return {};
    const Quad<float> sum = Variant::sum_terms(args_.input, list_, column);
    const bool is_rounded = !kIsPlainTable && args_.wire_dtype == DType::bfloat16;
    return is_rounded ? widen_quad(narrow_quad<BFloat16>(sum)) : sum;
  }

  template <class Sum>
  __device__ Sum sum_squares(const Quad<float>& first_gradient, float scale) const {
    SquareSum<Sum, RowGroup> square_sum(group_);
    square_sum.add_columns(multiply_quad(first_gradient, scale));
    for_each_remaining_column(
        [&](int column) { square_sum.add_columns(multiply_quad(sum_gradient(column), scale)); });
    return square_sum.get_total();
  }

  __device__ StoredElements load_elements(int column) const {
    StoredElements elements{{row_, get_dtype(), column, dim_}};
    if (count_moments() > 0)
      elements.first_moment = load_quad<kIsAligned>(get_moment(0), column, dim_);
    if (count_moments() > 1)
      elements.second_moment = load_quad<kIsAligned>(get_moment(1), column, dim_);
    return elements;
  }

  __device__ void store_elements(int column, const Elements& elements) const {
    store_quad_as<kIsAligned>(get_dtype(), row_, 0, column, dim_, elements.weights);
    if (count_moments() > 0)
      store_quad<kIsAligned>(get_moment(0), column, dim_, elements.first_moment);
    if (count_moments() > 1)
      store_quad<kIsAligned>(get_moment(1), column, dim_, elements.second_moment);
  }

  __device__ Elements update_elements(const StoredElements& stored, const Quad<float>& gradient,
                                      int column, bool& stays_finite) const {
    Elements elements{stored.weights.widen_to_float32(get_dtype())};
    std::array<float, 4> probes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const ElementState element =
          update_element(get_optimizer_kind(), coefficients_, learning_rate_,
                         {elements.weights.elements[i], stored.first_moment.elements[i],
                          stored.second_moment.elements[i]},
                         gradient.elements[i] * scale_);
      elements.weights.elements[i] = element.weight;
      elements.first_moment.elements[i] = element.first_moment;
      elements.second_moment.elements[i] = element.second_moment;
      probes[i] = probe_finiteness(element, count_moments());
    }
    dispatch_weight_type(get_dtype(), [&](auto zero) {
      using T = decltype(zero);
      if constexpr (!std::is_same_v<T, float>) {
        const RoundingNoise noise(coefficients_.rounding_seed, id_);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          elements.weights.elements[i] =
              round_stochastically<T>(elements.weights.elements[i], noise(column + i));
          probes[i] *= probe_overflow<T>(elements.weights.elements[i]);
        }
      }
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + (kIsAligned ? 0 : i) < dim_ && probes[i] != 0) stays_finite = false;
    }
    return elements;
  }

  const UpdateKernelArgs& args_;
  const OptimizerCoefficients& coefficients_;
  const RowGroup& group_;
  const TermList& list_;
  const std::int64_t id_;
  const int dim_;
  const std::int64_t slot_;
  const bool is_active_;
  float* const row_;
  float scale_;
  float learning_rate_;
};

__device__ void count_skipped_row(const UpdateKernelArgs& args) {
  make_atomic_ref(*args.skipped_row_count).fetch_add(1, ::cuda::memory_order_relaxed);
  if (args.totals != nullptr)
    make_atomic_ref(args.totals->skipped_row_count).fetch_add(1, ::cuda::memory_order_relaxed);
}

template <class Variant, bool kIsPlainTable, int kRegisterLimit>
__global__ void __launch_bounds__(Variant::kMaxBlockThreadCount,
                                  get_min_block_count(kRegisterLimit,
                                                      Variant::kMaxBlockThreadCount))
    update_rows(const __grid_constant__ SumBatch<UpdateKernelArgs> batch) {
  const SubGrid grid = batch.locate_block();
  const UpdateKernelArgs& args = batch.args_list[grid.args_index].args;
  const OptimizerCoefficients& coefficients = copy_to_shared(args.table.step_state->coefficients);
  __syncthreads();
  if (coefficients.is_cancelled) return;
  for_each_row<Variant>(
      args.input, batch.args_list[grid.args_index].arrival_counts, grid,
      [&](std::uint32_t row) { return args.input.segments.rows[row]; },
      [&](const auto& group, std::int64_t id, const TermList& list) {
        RowUpdater<Variant, kIsPlainTable> updater(args, coefficients, group, list, id);
        if (!updater.apply_gradient() && group.is_leader()) count_skipped_row(args);
      });
}

auto* choose_function(const UpdateKernelArgs& args) {
  using enum InputKind;
  const bool is_half = is_half_type(args.table.dtype);
  const bool has_moments = get_moment_count(args.table.optimizer_kind) > 0;
  // Moments follow the weights, which in half precision occupy dim / 2 words.
  const bool is_row_aligned = !is_half || !has_moments || args.input.dim % 8 == 0;
  const InputKind kind = is_row_aligned ? choose_input_kind(args.input) : general;
  if (needs_block_groups(args.input)) {
    if (kind == general) return update_rows<SumVariant<float, general, true>, false, 128>;
    return kind == aligned ? update_rows<SumVariant<float, aligned, true>, false, 128>
                           : update_rows<SumVariant<float, plain, true>, false, 80>;
  }
  if (kind == general) return update_rows<SumVariant<float, general, false>, false, 128>;
  if (kind == aligned) return update_rows<SumVariant<float, aligned, false>, false, 128>;
  return is_half || has_moments || args.wire_dtype != DType::float32
             ? update_rows<SumVariant<float, plain, false>, false, 80>
             : update_rows<SumVariant<float, plain, false>, true, 72>;
}

}  // namespace

void launch_update(std::span<const UpdateKernelArgs> args_list, const Tensor& arrival_counts,
                   Stream stream) {
  launch_sums(args_list, choose_function, arrival_counts, stream);
}

}  // namespace gradshard::detail::gpu
