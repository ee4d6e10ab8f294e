#include "core/kernels/cpu/half_rows.h"
#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/rows.h"
#include "core/kernels/cpu/running_sum.h"

namespace gradshard::detail::cpu {
namespace {

/// `kIsPlain` excludes weights and padding. Rows are pooled on the worker, so an id is its slot.
template <class T, bool kIsPlain, class Dim>
class BagPooler {
 public:
  /// `scratch` has capacity for two float32 rows.
  BagPooler(InstructionSet isa, const GatherKernelArgs& args, Dim dim, float* scratch,
            InvalidIndex& invalid_index)
      : args_(args), dim_(dim), isa_(isa), scratch_(scratch), invalid_index_(invalid_index) {}

  void pool_range(std::int64_t first_bag, std::int64_t end_bag) const {
    const Bags& bags = args_.bags;
    auto* output = static_cast<float*>(args_.out);
    for (std::int64_t bag = first_bag; bag < end_bag; ++bag) {
      prefetch_bytes(output + std::min(bag + 4, end_bag - 1) * bags.out_stride,
                     dim_ * sizeof(float));
      float* out = output + bag * bags.out_stride;
      const std::int64_t count = sum_bag(bags.splits[bag], bags.splits[bag + 1], out);
      if (bags.divisors == nullptr) continue;
      const float divisor = bags.divisors[bag] =
          static_cast<float>(std::max<std::int64_t>(count, 1));
      for (std::int64_t column = 0; column < dim_; ++column) out[column] /= divisor;
    }
    if (args_.ids_copy == nullptr) return;
    const std::int64_t end = bags.splits[end_bag];
    for (std::int64_t i = bags.splits[first_bag]; i < end; ++i) args_.ids_copy[i] = args_.ids[i];
  }

 private:
  // Unsigned arithmetic, as the address of an invalid id is prefetched too.
  const T* get_row(std::int64_t id) const {
    const std::uintptr_t offset = static_cast<std::uintptr_t>(id) * args_.stride * sizeof(float);
    return std::bit_cast<const T*>(std::bit_cast<std::uintptr_t>(args_.matrix) + offset);
  }

  /// Returns the number of ids that are not padding.
  std::int64_t sum_bag(std::int64_t first, std::int64_t end, float* out) const {
    std::int64_t count = end - first;
    for (std::int64_t i = first; i == first || i < end; i += kBagChunkSize) {
      dispatch_running_sum(dim_, scratch_, 0.F, [&](auto sum) {
        count -= add_rows(i, std::min(end, i + kBagChunkSize), sum);
        if (i > first) sum.add_row(out);
        sum.store_sum(out);
      });
    }
    return count;
  }

  /// Returns the number of padding ids.
  std::int64_t add_rows(std::int64_t first, std::int64_t end, auto& sum) const {
    const auto row_bytes = static_cast<std::int64_t>(dim_ * sizeof(T));
    const std::int64_t last = args_.id_count - std::int64_t{1};
    std::int64_t padding_count = 0;
    for (std::int64_t i = first; i < end; ++i) {
      prefetch_bytes(get_row(args_.ids[std::min(i + get_prefetch_distance(row_bytes), last)]),
                     row_bytes);
      const std::int64_t id = args_.ids[i];
      if (!is_index_in_range(id, args_.row_count)) [[unlikely]] {
        invalid_index_.report_index(args_.table_index, i, id);
      } else if (!kIsPlain && args_.bags.is_padding(id)) {
        ++padding_count;
      } else {
        sum.add_row(load_float32_row(get_row(id)), kIsPlain ? 1 : args_.bags.get_weight(i));
      }
    }
    return padding_count;
  }

  const float* load_float32_row(const T* row) const {
    if constexpr (std::is_same_v<T, float>) {
      return row;
    } else {
      widen_row(isa_, row, dim_, scratch_ + dim_);
      return scratch_ + dim_;
    }
  }

  GatherKernelArgs args_;
  Dim dim_;
  InstructionSet isa_;
  float* scratch_;
  InvalidIndex& invalid_index_;
};

}  // namespace

void pool_bags(const CpuKernelContext& context, const GatherKernelArgs& args,
               InvalidIndex& invalid_index) {
  const std::int64_t moved_bytes =
      estimate_row_bytes(std::int64_t{args.id_count} + args.bags.count, args.dim * 4);
  const bool is_plain = args.bags.weights == nullptr && !args.bags.padding.exists;
  context.thread_pool.for_each_range(
      args.bags.count, moved_bytes, [&](std::int64_t begin, std::int64_t end) {
        auto* scratch =
            static_cast<float*>(get_thread_scratch(ScratchPurpose::sum, 2 * args.dim * 4));
        dispatch_weight_type(args.dtype, [&]<class T>(T) {
          dispatch_dim<float>(context.isa, args.dim, [&]<class Dim>(Dim dim) {
            const InstructionSet isa = context.isa;
            is_plain ? BagPooler<T, true, Dim>(isa, args, dim, scratch, invalid_index)
                           .pool_range(begin, end)
                     : BagPooler<T, false, Dim>(isa, args, dim, scratch, invalid_index)
                           .pool_range(begin, end);
          });
        });
      });
}

}  // namespace gradshard::detail::cpu
