// How CPU ranks signal and wait.
#pragma once

#include <sched.h>

#include <chrono>

#include "core/faults.h"
#include "cpu/futex.h"

namespace afd::cpu {

// A peer that is about to answer is cheaper to yield to than to sleep for. Longer, and the scheduler takes
// this core for busy and leaves two working ranks on another.
constexpr uint64_t kYieldNs = 8'000;
// A sleeper looks at the board this often.
constexpr int64_t kNapNs = 20'000'000;
// A sender wakes its peers after this many bytes, so that they work on early rows while it writes later ones.
constexpr int kWakeBytes = 1 << 20;

inline uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Sequentially consistent, here and in `wait_for`: either the waker sees the sleeper, or the sleeper sees the bell.
inline void wake(WindowHead& head) {
  __atomic_fetch_add(&head.bell, 1, __ATOMIC_SEQ_CST);
  if (__atomic_load_n(&head.sleepers, __ATOMIC_SEQ_CST)) futex_wake(&head.bell);
}

// Whether `arrived` came true. If not, the exchange has failed. `peer` is numbered through both roles.
template <class Arrived>
bool wait_for(const Endpoint& e, int peer, uint64_t sequence, Arrived arrived) {
  if (arrived()) return true;
  WindowHead& head = *reinterpret_cast<WindowHead*>(e.window);
  const uint64_t start = now_ns();
  Vigil vigil;
  while (!arrived()) {
    const uint64_t now = now_ns();
    if (now - start < kYieldNs) {
      sched_yield();
      continue;
    }
    vigil = keep_vigil(e, vigil, peer, sequence, now);
    if (vigil.over) return false;
    __atomic_fetch_add(&head.sleepers, 1, __ATOMIC_SEQ_CST);
    const uint32_t bell = __atomic_load_n(&head.bell, __ATOMIC_SEQ_CST);
    if (!arrived()) futex_wait(&head.bell, bell, kNapNs);
    __atomic_fetch_sub(&head.sleepers, 1, __ATOMIC_RELAXED);
  }
  return true;
}

inline void send_header(const Box& box, Header header) {
  store_relaxed(&box.header->tag_word, header.tag_word);
  store_release(&box.header->tokens_word, header.tokens_word);  // release: publishes the routes
}

// Rule 2: waits for every peer's header.
inline bool wait_for_headers(const Endpoint& e, Cursor cursor, Header* headers) {
  const auto arrived = [&](int p) {
    const Header* header = e.inbox(p, cursor).header;
    headers[p] = {load_acquire(&header->tokens_word), load_relaxed(&header->tag_word)};
    return headers[p].belongs_to(cursor.sequence);
  };
  for (int p = 0; p < e.peers; ++p) {
    if (arrived(p)) continue;
    const uint64_t start = now_ns();
    if (!wait_for(e, e.first_peer + p, cursor.sequence, [&] { return arrived(p); })) return false;
    tally(&e.control->waited_ns[p], now_ns() - start);
  }
  return true;
}

// The token's row from `peer`, or null if the exchange has failed.
inline const char* wait_for_row(const Endpoint& e, int peer, Cursor cursor, int token) {
  const Box box = e.inbox(peer, cursor);
  const auto arrived = [&] { return load_acquire(&box.flags[token]) == cursor.flag(); };
  return wait_for(e, e.first_peer + peer, cursor.sequence, arrived) ? e.mailbox_of(peer) + e.in.row_at(cursor, token)
                                                                    : nullptr;
}

inline void advance(Cursor& cursor, int depth) {
  const Cursor next = cursor.next(depth);
  store_relaxed(&cursor.sequence, next.sequence);  // `stats` may be reading it
  cursor.row_slot = next.row_slot;
  cursor.route_slot = next.route_slot;
}

}  // namespace afd::cpu
