#pragma once

#include <cstdint>

namespace gradshard::detail::cpu {

enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

/// The widest instruction set that the CPU supports and GRADSHARD_ISA allows.
InstructionSet choose_instruction_set();

#ifdef __x86_64__
template <class Loop>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,bmi2,f16c"),
  gnu::flatten]] void run_avx512(const Loop& loop) {
  loop();
}

template <class Loop>
[[gnu::target("avx2,bmi2,f16c"), gnu::flatten]] void run_avx2(const Loop& loop) {
  loop();
}
#endif

template <class Loop>
[[gnu::flatten]] void run_baseline(const Loop& loop) {
  loop();
}

/// Runs `loop` and its callees compiled for AVX2 or AVX-512. For the baseline it only returns
/// false.
template <class Loop>
bool run_with_wide_vectors([[maybe_unused]] InstructionSet isa, [[maybe_unused]] const Loop& loop) {
#ifdef __x86_64__
  if (isa == InstructionSet::avx512) run_avx512(loop);
  if (isa == InstructionSet::avx2) run_avx2(loop);
#endif
  return isa != InstructionSet::baseline;
}

template <class Loop>
void run_vectorized(InstructionSet isa, const Loop& loop) {
  if (!run_with_wide_vectors(isa, loop)) run_baseline(loop);
}

}  // namespace gradshard::detail::cpu
