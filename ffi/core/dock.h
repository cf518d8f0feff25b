// Where a rank leaves parcels for other hosts, and finds theirs. The rank and its courier share it.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <system_error>
#include <vector>

#include "core/parcel.h"

namespace afd {

// Wakes a thread that sleeps in poll(). It costs no system call while that thread is awake.
class Alarm {
 public:
  Alarm() {
    if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "could not make an eventfd");
  }
  Alarm(const Alarm&) = delete;
  ~Alarm() { close(fd_); }
  int fd() const { return fd_; }

  // Both exchange the word: either the ringer sees the sleeper, or the sleeper sees what was done before the ring.
  void ring() {
    if (asleep_.exchange(false)) eventfd_write(fd_, 1);
  }
  // Look for work once more after this, and then sleep.
  void set() {
    eventfd_t rings;
    eventfd_read(fd_, &rings);
    asleep_.exchange(true);
  }
  void cancel() { asleep_ = false; }

 private:
  const int fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  std::atomic<bool> asleep_ = false;
};

struct Dock {
  struct Memory {
    std::shared_ptr<char> data;
    size_t bytes = 0;
    bool on_gpu = false;
    bool staged = false;  // it is the host's, and a GPU reads and writes it
  };

  Shape shape;
  int rank;
  uint64_t first_sequence;
  Memory marks, cargo;      // marks are in host memory, and start as zeros
  std::vector<Wire> wires;  // those to other hosts
  Alarm alarm;              // a GPU cannot ring it
  std::function<void()> adopt_thread = [] {}, wake_rank = [] {};
};

// A dock as Python holds it, so that no thread's share of it needs the interpreter.
struct DockHandle {
  std::shared_ptr<Dock> dock;
};

}  // namespace afd
