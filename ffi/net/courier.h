// A rank's progress thread. It mirrors each parcel that the rank rings for to the other host: by put, fence and
// flag, or in letters.
#pragma once

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <span>
#include <utility>

#include "net/letters.h"

namespace afd::net {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

template <class Transport>
class Courier {
 public:
  // With spare cores it stays awake through the pauses of a model's step. Without, it leaves them to the ranks.
  static constexpr Clock::duration kLongWatch = 10ms, kShortWatch = 20us;
  // Neither a GPU's doorbell nor an RDMA write can wake a thread. So it sleeps in naps, each a small share of the time
  // that it has been idle, which is then all that a late start can cost.
  static constexpr int kNapShare = 64;
  static constexpr Clock::duration kShortestNap = 200us, kLongestNap = 5ms;
  static constexpr size_t kTidyBytes = 8 << 10;  // about a microsecond's work

  Courier(std::shared_ptr<Transport> transport, std::shared_ptr<Dock> dock, bool spare_cores)
      : transport_(transport),
        dock_(dock),
        parcels_(Parcels::towards(!dock->shape.is_ffn(dock->rank), dock->shape)),
        watch_(spare_cores ? kLongWatch : kShortWatch) {
    for (const Wire& wire : dock->wires) rounds_.push_back({wire, {dock->first_sequence, 0, 0}});
  }

  // The thread's body. It returns after `stop`.
  void run() {
    dock_->adopt_thread();
    auto busy_at = Clock::now();
    while (!stopping_) {
      const bool busy = work();
      const auto now = Clock::now();
      if (busy) {
        busy_at = now;
      } else if (now - busy_at < watch_) {
        if (!tidy()) sched_yield();
      } else if (nap(std::clamp((now - busy_at) / kNapShare, kShortestNap, kLongestNap))) {
        busy_at = Clock::now();
      }
    }
  }

  // The rest is for other threads.
  void stop() { stopping_ = true, dock_->alarm.ring(); }
  // Says that parcels are about to come.
  void rouse() { roused_ = true, dock_->alarm.ring(); }
  uint64_t bytes_sent() const { return bytes_sent_; }

  // Asks that all parcels rung for so far be delivered. They have been, or never will be, once it is `drained`.
  void drain() { ++drains_asked_, dock_->alarm.ring(); }
  bool drained() const { return drains_done_ == drains_asked_; }

  // For the benchmark: the seconds for a round trip of just the last exchange's puts. Negative if it was stopped.
  std::future<double> time_bare_puts(int rounds) {
    bare_seconds_ = {};
    auto seconds = bare_seconds_.get_future();
    bare_rounds_ = rounds, dock_->alarm.ring();
    return seconds;
  }

 private:
  // One wire's outward parcels.
  struct Round {
    Wire wire;
    Cursor cursor;
    size_t sent = 0;                  // of the cursor's parcel
    size_t last_size = 0;             // of the one before
    std::span<const char> held = {};  // what this core's cache may still have of that one
    bool by_letter = false;
  };

  // Whether there was any.
  bool work() {
    const uint64_t asked = drains_asked_;  // before the doorbells that it speaks of
    bool busy = roused_ && roused_.exchange(false);
    for (Round& round : rounds_)
      while (deliver(round)) busy = true;
    busy |= transport_->progress();
    if (const uint64_t flags = sum_of_flags(); flags != std::exchange(flags_seen_, flags)) {
      dock_->wake_rank();
      busy = true;
    }
    if (asked != std::exchange(drains_begun_, asked)) transport_->flush(), busy = true;
    if (transport_->settled()) drains_done_ = drains_begun_;
    if (bare_rounds_) bare_seconds_.set_value(bare_puts(bare_rounds_.exchange(0)));
    return busy;
  }

  // Whether the doorbell had rung.
  bool deliver(Round& round) {
    const Cursor cursor = round.cursor;
    const Mark mark{load_acquire(round.wire.bells + cursor.row_slot)};  // acquire: the records have been written
    const size_t ready = parcels_.bytes(mark.records());
    if (!mark.belongs_to(cursor.sequence) || !(mark.is_last() || ready > round.sent)) return false;
    bytes_sent_ += ready - round.sent + sizeof mark;
    // A long put saves the receiver a copy, but leaves the bytes in that core's cache, where a GPU reads them slowly.
    if (!round.sent)
      round.by_letter = (round.wire.staged || ready <= kLongestLetter) && transport_->takes_letters(round.wire);
    if (round.by_letter) {
      send_letters(round, mark, ready);
    } else {
      send(round.wire, parcels_.at(cursor) + round.sent, ready - round.sent, cursor.row_slot, mark.word);
    }
    round.sent = ready;
    if (!mark.is_last()) return true;
    const size_t held = round.wire.staged && round.by_letter ? ready : 0;
    round = {round.wire, cursor.next(dock_->shape.depth), 0, ready, {round.wire.out + parcels_.at(cursor), held}};
    return true;
  }

  // In idle moments: readies a little of a sent parcel for the GPU's next write. Whether there was any left.
  bool tidy() {
    for (Round& round : rounds_) {
      if (round.held.empty()) continue;
      const size_t bytes = std::min(round.held.size(), kTidyBytes);
      demote(round.held.data(), bytes);
      round.held = round.held.subspan(bytes);
      return true;
    }
    return false;
  }

  void send_letters(const Round& round, Mark mark, size_t end) {
    size_t at = round.sent;
    do {
      const size_t bytes = letter_bytes(at, end);
      transport_->send_letter(round.wire, parcels_.at(round.cursor) + at, bytes,
                              {uint32_t(dock_->rank), round.cursor.row_slot, at, mark});
      at += bytes;
    } while (at < end);
  }

  void send(const Wire& wire, size_t at, size_t bytes, int slot, uint64_t word) {
    if (bytes) transport_->put(wire, at, bytes);
    transport_->fence();  // the flag lands after the records, and after the flag that it replaces
    transport_->flag(wire, slot, word);
  }

  // It changes when one does.
  uint64_t sum_of_flags() const {
    uint64_t sum = 0;
    for (const Round& round : rounds_)
      for (int slot = 0; slot < dock_->shape.depth; ++slot) sum += load_relaxed(round.wire.flags + slot);
    return sum;
  }

  // Whether it found work instead.
  bool nap(Clock::duration length) {
    dock_->alarm.set();
    const bool busy = work();
    if (pollfd files[] = {{busy || stopping_ ? -1 : transport_->arm(), POLLIN, 0}, {dock_->alarm.fd(), POLLIN, 0}};
        files[0].fd >= 0) {
      const timespec limit{0, std::chrono::nanoseconds(length).count()};
      ppoll(files, 2, &limit, nullptr);
    }
    dock_->alarm.cancel();
    return busy;
  }

  double bare_puts(int count) {
    const int slot = dock_->shape.depth;
    const auto send_all = [&] {
      for (const Round& round : rounds_) send(round.wire, 0, round.last_size, slot, bare_flag_);
    };
    const auto wait_for_all = [&] {
      for (const Round& round : rounds_)
        while (load_acquire(round.wire.flags + slot) < bare_flag_) {
          if (transport_->progress()) continue;
          if (stopping_) return false;
          sched_yield();
        }
      return true;
    };
    auto start = Clock::now();
    for (int i = 0; i <= count; ++i) {
      ++bare_flag_;
      if (!dock_->shape.is_ffn(dock_->rank)) send_all();
      if (!wait_for_all()) return -1;
      if (dock_->shape.is_ffn(dock_->rank)) send_all();
      if (i == 0) start = Clock::now();  // the peers have come
    }
    return std::chrono::duration<double>(Clock::now() - start).count() / count;
  }

  const std::shared_ptr<Transport> transport_;
  const std::shared_ptr<Dock> dock_;
  const Parcels parcels_;
  const Clock::duration watch_;
  std::vector<Round> rounds_;
  uint64_t flags_seen_ = 0, drains_begun_ = 0, bare_flag_ = 0;
  std::atomic<bool> stopping_ = false, roused_ = false;
  std::atomic<uint64_t> bytes_sent_ = 0, drains_asked_ = 0, drains_done_ = 0;
  std::atomic<int> bare_rounds_ = 0;
  std::promise<double> bare_seconds_;
};

}  // namespace afd::net
