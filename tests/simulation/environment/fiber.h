#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <boost/context/stack_context.hpp>
#include <cstddef>
#include <functional>

namespace gradshard::simulation {

/// A function with its own stack and its own C++ exception state, on the caller's thread.
///
/// boost::context::fiber has neither that state nor, in Debian's build, AddressSanitizer's
/// annotations, so this class uses the context switch below it.
class Fiber {
 public:
  /// `body` must not throw, and must have returned before the fiber is destroyed.
  explicit Fiber(std::function<void()> body);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Runs `body` until it calls `suspend` or returns.
  void resume();
  void suspend();

 private:
  /// `__cxa_eh_globals` of the Itanium C++ ABI, which the runtime keeps for each thread.
  struct ExceptionState {
    void* caught_exceptions = nullptr;
    unsigned uncaught_exception_count = 0;
  };

  static void run_body(boost::context::detail::transfer_t transfer);
  void swap_exception_state();

  std::function<void()> body_;
  boost::context::stack_context stack_;
  /// Of the side that is not running: the fiber or the caller of `resume`.
  boost::context::detail::fcontext_t inactive_context_;
  ExceptionState inactive_exception_state_;
  // For AddressSanitizer.
  [[maybe_unused]] const void* caller_stack_bottom_ = nullptr;
  [[maybe_unused]] std::size_t caller_stack_size_ = 0;
};

}  // namespace gradshard::simulation
