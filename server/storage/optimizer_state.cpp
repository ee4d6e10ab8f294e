#include "server/storage/optimizer_state.h"

#include <bit>
#include <cstddef>
#include <span>

#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

OptimizerStepState make_initial_state(const TableOptions& options) {
  OptimizerStepState state;
  state.optimizer_kind = static_cast<OptimizerKind>(options.optimizer.index());
  state.learning_rate = get_optimizer_learning_rate(options.optimizer);
  state.weight_decay = options.weight_decay;
  OptimizerCoefficients& coefficients = state.coefficients;
  coefficients.clip_norm = options.clip_norm.value_or(0);
  std::visit(
      [&](const auto& optimizer) {
        if constexpr (requires { optimizer.eps; })
          coefficients.eps = static_cast<float>(optimizer.eps);
      },
      options.optimizer);
  if (const auto* adam = std::get_if<Adam>(&options.optimizer)) {
    state.beta1 = adam->beta1;
    state.beta2 = adam->beta2;
    coefficients.one_minus_beta1 = static_cast<float>(1 - adam->beta1);
    coefficients.one_minus_beta2 = static_cast<float>(1 - adam->beta2);
  } else if (const auto* ftrl = std::get_if<Ftrl>(&options.optimizer)) {
    coefficients.l1 = static_cast<float>(ftrl->l1);
    coefficients.l2 = static_cast<float>(ftrl->l2);
    coefficients.beta = static_cast<float>(ftrl->beta);
  }
  return state;
}

}  // namespace

OptimizerState::OptimizerState(Context& context, const TableOptions& options, std::uint64_t seed)
    : memory_(Tensor::empty({sizeof(OptimizerStepState)}, DType::byte,
                            context.get_backend(options.device).get_device())),
      learning_rate_(get_optimizer_learning_rate(options.optimizer)) {
  OptimizerStepState state = make_initial_state(options);
  state.seed = seed;
  beta1_ = default_beta1_ = state.beta1;
  context.copy_tensor(std::as_bytes(std::span(&state, 1)), memory_);
}

Tensor OptimizerState::get_step_count_memory() const {
  constexpr std::int64_t kOffset = offsetof(OptimizerStepState, step_count);
  return memory_.slice(kOffset, kOffset + sizeof(std::int64_t));
}

std::int64_t OptimizerState::read_step_count(Context& context) const {
  std::int64_t step_count = 0;
  context.copy_tensor(get_step_count_memory(), std::as_writable_bytes(std::span(&step_count, 1)));
  return step_count;
}

void OptimizerState::set_step_count(Context& context, std::int64_t step_count) const {
  context.copy_tensor(std::as_bytes(std::span(&step_count, 1)), get_step_count_memory());
}

void OptimizerState::clear_push_flag(Context& context) const {
  context.get_backend(memory_.device()).zero_bytes(&get_kernel_state()->was_pushed, sizeof(int));
}

void OptimizerState::set_learning_rate(Context& context, double learning_rate) {
  if (learning_rate == learning_rate_) return;
  context.get_backend(memory_.device())
      .for_each_element(SetLearningRate{get_kernel_state(), learning_rate}, 1, 1);
  learning_rate_ = learning_rate;
}

// Kernels write the values, as a copy could wait for a GPU.
void OptimizerState::set_beta1(Context& context, std::optional<double> beta1) {
  const double value = beta1.value_or(default_beta1_);
  if (value == beta1_) return;
  Backend& backend = context.get_backend(memory_.device());
  OptimizerStepState* state = get_kernel_state();
  backend.for_each_element(FillSequence{std::bit_cast<std::int64_t>(value),
                                        reinterpret_cast<std::int64_t*>(&state->beta1)},
                           1, 1);
  backend.for_each_element(
      FillColumns{&state->coefficients.one_minus_beta1, 0, static_cast<float>(1 - value)}, 1, 1);
  beta1_ = value;
}

}  // namespace gradshard::detail
