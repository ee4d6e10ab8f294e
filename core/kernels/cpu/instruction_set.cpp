#include "core/kernels/cpu/instruction_set.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "core/base/throw_error.h"

namespace gradshard::detail::cpu {
namespace {

InstructionSet get_widest_supported_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
  }
#endif
  return InstructionSet::baseline;
}

InstructionSet get_widest_allowed_set() {
  const char* setting = std::getenv("GRADSHARD_ISA");
  const std::string_view name = setting != nullptr ? setting : "";
  if (name.empty() || name == "avx512") return InstructionSet::avx512;
  if (name == "avx2") return InstructionSet::avx2;
  if (name == "baseline") return InstructionSet::baseline;
  throw_error("GRADSHARD_ISA must be baseline, avx2 or avx512, not '{}'", name);
}

}  // namespace

InstructionSet choose_instruction_set() {
  return std::min(get_widest_supported_set(), get_widest_allowed_set());
}

}  // namespace gradshard::detail::cpu
