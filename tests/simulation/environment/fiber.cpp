#include "tests/simulation/environment/fiber.h"

#include <cxxabi.h>

#include <boost/context/protected_fixedsize_stack.hpp>
#include <utility>
#include <vector>

#if __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
#define IF_ADDRESS_SANITIZER(call) call
#else
#define IF_ADDRESS_SANITIZER(call)
#endif

namespace gradshard::simulation {
namespace {

using boost::context::stack_context;
using boost::context::detail::jump_fcontext;

constexpr std::size_t kStackBytes = 1 << 20;

/// Reuse avoids the page faults of a new mapping for each fiber.
std::vector<stack_context> free_stacks;

stack_context allocate_stack() {
  if (free_stacks.empty()) return boost::context::protected_fixedsize_stack(kStackBytes).allocate();
  const stack_context stack = free_stacks.back();
  free_stacks.pop_back();
  return stack;
}

[[maybe_unused]] char* get_stack_bottom(const stack_context& stack) {
  return static_cast<char*>(stack.sp) - stack.size;
}

}  // namespace

Fiber::Fiber(std::function<void()> body)
    : body_(std::move(body)),
      stack_(allocate_stack()),
      inactive_context_(boost::context::detail::make_fcontext(stack_.sp, stack_.size, run_body)) {}

Fiber::~Fiber() {
  IF_ADDRESS_SANITIZER(__asan_unpoison_memory_region(get_stack_bottom(stack_), stack_.size));
  free_stacks.push_back(stack_);
}

void Fiber::resume() {
  [[maybe_unused]] void* fake_stack = nullptr;
  swap_exception_state();
  IF_ADDRESS_SANITIZER(
      __sanitizer_start_switch_fiber(&fake_stack, get_stack_bottom(stack_), stack_.size));
  inactive_context_ = jump_fcontext(inactive_context_, this).fctx;
  IF_ADDRESS_SANITIZER(__sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr));
  swap_exception_state();
}

void Fiber::suspend() {
  [[maybe_unused]] void* fake_stack = nullptr;
  IF_ADDRESS_SANITIZER(
      __sanitizer_start_switch_fiber(&fake_stack, caller_stack_bottom_, caller_stack_size_));
  inactive_context_ = jump_fcontext(inactive_context_, nullptr).fctx;
  IF_ADDRESS_SANITIZER(
      __sanitizer_finish_switch_fiber(fake_stack, &caller_stack_bottom_, &caller_stack_size_));
}

// Not instrumented, because its frame outlives the fiber's fake stack.
[[gnu::no_sanitize_address]] void Fiber::run_body(boost::context::detail::transfer_t transfer) {
  Fiber& fiber = *static_cast<Fiber*>(transfer.data);
  fiber.inactive_context_ = transfer.fctx;
  IF_ADDRESS_SANITIZER(__sanitizer_finish_switch_fiber(nullptr, &fiber.caller_stack_bottom_,
                                                       &fiber.caller_stack_size_));
  fiber.body_();
  IF_ADDRESS_SANITIZER(__sanitizer_start_switch_fiber(nullptr, fiber.caller_stack_bottom_,
                                                      fiber.caller_stack_size_));
  jump_fcontext(fiber.inactive_context_, nullptr);
}

void Fiber::swap_exception_state() {
  std::swap(*reinterpret_cast<ExceptionState*>(abi::__cxa_get_globals()),
            inactive_exception_state_);
}

}  // namespace gradshard::simulation
