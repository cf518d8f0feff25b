// Counts Ctrl-Cs. Python runs its own handler only when the main thread comes back from native code, and a main
// thread that waits for a peer may never do so.
#pragma once

#include <atomic>
#include <csignal>

namespace afd::cpu {

class Interrupts {
 public:
  // Goes in front of the present handler, which still runs.
  static void watch() {
    struct sigaction action;
    sigaction(SIGINT, nullptr, &action);
    const auto present = action.sa_handler;
    if (action.sa_flags & SA_SIGINFO || present == on_signal || present == SIG_DFL || present == SIG_IGN) return;
    next_ = present;
    action.sa_handler = on_signal;
    sigaction(SIGINT, &action, nullptr);
  }

  static int count() { return count_; }

 private:
  static void on_signal(int signal) {
    ++count_;
    next_(signal);
  }

  static inline std::atomic<int> count_;
  static inline void (*next_)(int);
};

}  // namespace afd::cpu
