#include "core/kernels/cpu/backend.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/kernels/cpu/kernels.h"

namespace gradshard::detail::cpu {
namespace {

// The bytes that a kernel moves decide whether it runs on several threads.
std::int64_t estimate_moved_bytes(const PlanKernelArgs& args) {
  return std::int64_t{args.id_count} * 64;
}
std::int64_t estimate_moved_bytes(const GatherKernelArgs& args) {
  return args.id_count * args.dim * 4;
}
template <class Args>
std::int64_t estimate_moved_bytes(const Args& args) {
  return args.input.segments.id_count * args.input.dim * 4;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const ThreadPool& thread_pool, std::pmr::memory_resource* vector_memory)
      : Backend(Device::cpu()),
        context_{thread_pool, choose_instruction_set(), get_memory_pool()},
        vector_memory_(vector_memory) {}

  // Tables are sorted separately, which needs fewer key bits and less cache than a combined sort.
  void build_plans(std::span<const PlanKernelArgs> args_list, PlanStatus* status) override {
    PooledVector<std::int64_t> offsets(1, 0, vector_memory_);
    for (const PlanKernelArgs& args : args_list) {
      offsets.push_back(offsets.back() + round_up(get_plan_scratch_bytes(context_, args), 64));
    }
    const Tensor scratch = get_memory_pool().allocate_tensor({offsets.back()}, DType::byte);
    auto* base = scratch.mutable_data<std::byte>();
    for_each_table(args_list, [&](const PlanKernelArgs& args) {
      cpu::build_plan(context_, args, base + offsets[&args - args_list.data()],
                      *get_invalid_index());
    });
    *status = {*get_invalid_index()};
    if (!status->invalid_id.exists()) return;
    for (const PlanKernelArgs& args : args_list)
      std::fill_n(args.bounds, args.placement.get_shard_count() + 1, 0);
  }

  void gather_rows(std::span<const GatherKernelArgs> args_list) override {
    for_each_table(args_list, [&](const GatherKernelArgs& args) {
      (args.bags.splits != nullptr ? cpu::pool_bags : cpu::gather_rows)(context_, args,
                                                                        *get_invalid_index());
    });
  }

  void merge_rows(std::span<MergeKernelArgs> args_list, DType dtype) override {
    const auto widened_inputs = widen_inputs(args_list);
    const Tensor partials = attach_partials(args_list, dtype);
    for_each_table(args_list,
                   [&](const MergeKernelArgs& args) { cpu::merge_rows(context_, args, dtype); });
  }

  void update_rows(std::span<UpdateKernelArgs> args_list, StepStatus* status) override {
    *status = {};
    attach_status(args_list, status);
    const auto widened_inputs = widen_inputs(args_list);
    const Tensor partials = attach_partials(args_list, DType::float32);
    for_each_table(args_list, [&](const UpdateKernelArgs& args) {
      args.table.step_state->begin_step(args.is_known_pushed);
      cpu::update_rows(context_, args);
    });
  }

  void for_each_element(const ElementOp& op, std::int64_t row_count,
                        std::int64_t column_count) override {
    cpu::for_each_element(context_, op, row_count, column_count);
  }

  void compute_prefix_sums(std::int64_t* values, std::int64_t count) override {
    std::inclusive_scan(values, values + count, values);
  }

  std::int64_t select_flagged(const std::int64_t* flags, std::int64_t count,
                              std::int64_t* positions) override {
    std::int64_t selected_count = 0;
    for (std::int64_t i = 0; i < count; selected_count += flags[i++]) positions[selected_count] = i;
    return selected_count;
  }

  void multiply_matrices(const ProductKernelArgs& args) override {
    cpu::multiply_matrices(context_, args);
  }

  void copy_bytes(const void* source, void* target, std::int64_t bytes) override {
    if (bytes > 0) std::memmove(target, source, bytes);
  }

  void zero_bytes(void* memory, std::int64_t bytes) override {
    if (bytes > 0) std::memset(memory, 0, bytes);
  }

 private:
  /// The CPU's sum kernels support neither half-precision rows nor divisors.
  template <class Args>
  [[nodiscard]] PooledVector<Tensor> widen_inputs(std::span<Args> args_list) {
    PooledVector<Tensor> matrices(vector_memory_);
    for (Args& args : args_list) {
      if (Tensor matrix = widen_rows(args.input); matrix.numel() > 0)
        matrices.push_back(std::move(matrix));
    }
    return matrices;
  }

  template <class Args, class Body>
  void for_each_table(std::span<Args> args_list, const Body& body) const {
    std::int64_t moved_bytes = 0;
    for (const Args& args : args_list) moved_bytes += estimate_moved_bytes(args);
    context_.thread_pool.for_each(std::ssize(args_list), moved_bytes,
                                  [&](std::int64_t i) { body(args_list[i]); });
  }

  CpuKernelContext context_;
  std::pmr::memory_resource* vector_memory_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const ThreadPool& thread_pool,
                                      std::pmr::memory_resource* vector_memory) {
  return std::make_unique<CpuBackend>(thread_pool, vector_memory);
}

}  // namespace gradshard::detail::cpu
