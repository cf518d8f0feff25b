// What every kernel does first and last, and how it waits.
#pragma once

#include "core/faults.h"
#include "core/numbers.h"
#include "cuda/span.cuh"

namespace afd::gpu {

// The board is across PCIe, so a waiting thread looks at it only after this many looks at its data.
constexpr uint32_t kPollsPerVigil = 2048;

// A block's place in the sequence of exchanges. Making one only issues loads: the first question waits for them.
struct Turn {
  Cursor cursor;
  uint32_t generation, failed;

  AFD_DEVICE Turn(const Endpoint& e, const Cursor* cursors)
      : cursor(bits_as<Cursor>(load16(cursors + block()))),
        generation(load_relaxed(&e.control->generation)),
        failed(load_relaxed(&e.control->failed)) {}

  // Once the exchange has closed, its windows and board are gone and its control block may be another's.
  AFD_DEVICE bool working(const Endpoint& e) const { return generation == e.generation && !failed; }

  // Whether the call may go ahead. A call that is out of order fails the exchange.
  AFD_DEVICE bool admits(const Endpoint& e, bool in_order) const {
    if (!working(e)) return false;
    if (!in_order) fail_stale(e, cursor.sequence);
    return in_order;
  }

  // Advances this block's cursor, and a share of those of the blocks that this grid does not have.
  AFD_DEVICE void end(const Endpoint& e, Cursor* cursors) const {
    __syncthreads();  // every warp has read the old one
    if (!working(e)) return;
    for (int b = block() + threadIdx.x * blocks(); b < e.blocks; b += blockDim.x * blocks())
      cursors[b] = cursor.next(e.shape.depth);
  }
};

AFD_DEVICE uint64_t finished_exchanges(const Endpoint& e) { return bits_as<uint64_t>(load8(e.control->finished)); }

// One thread's waits during one kernel. Once it has given up it waits no more.
class Patience {
 public:
  // Call after each look that found nothing. `peer` is numbered from the first of the other role.
  AFD_DEVICE bool keep_waiting(const Endpoint& e, int peer, uint64_t sequence) {
    if (polls_ == kGaveUp) return false;
    if (++polls_ < kPollsPerVigil) return true;
    polls_ = vigil_.give_up(e, e.first_peer + peer, sequence, now_ns()) ? kGaveUp : 0;
    return polls_ != kGaveUp;
  }

  // Call when a wait has ended, so that the next has a deadline of its own.
  AFD_DEVICE void rest() { vigil_ = {}; }

  template <class Arrived>
  AFD_DEVICE bool wait(const Endpoint& e, int peer, uint64_t sequence, Arrived arrived) {
    while (!arrived())
      if (!keep_waiting(e, peer, sequence)) return false;
    rest();
    return true;
  }

  // Acquire: pairs with the fence in `send_in_waves`, and makes the row visible.
  AFD_DEVICE bool wait_for_flag(const Endpoint& e, int peer, Cursor cursor, int token) {
    const uint64_t* flag = e.inbox(peer, cursor).flags + token;
    return wait(e, peer, cursor.sequence, [&] { return load_acquire(flag) == cursor.flag(); });
  }

  // Rule 2. Block 0 keeps the time for the statistics.
  AFD_DEVICE bool wait_for_header(const Endpoint& e, int peer, Cursor cursor, Header& header) {
    const Header* from = e.inbox(peer, cursor).header;
    uint64_t start = 0, waited = 0;
    const bool arrived = wait(e, peer, cursor.sequence, [&] {
      header = read_header(from);
      if (block() == 0) {
        const uint64_t now = now_ns();
        if (!start) start = now;
        waited = now - start;
      }
      return header.belongs_to(cursor.sequence);
    });
    if (waited) tally(&e.control->waited_ns[peer], waited);
    return arrived;
  }

  // Relaxed: each word carries its stamp, and a header vouches for no other data.
  AFD_DEVICE static Header read_header(const Header* from) {
    return {load_relaxed(&from->tokens_word), load_relaxed(&from->tag_word)};
  }

  AFD_DEVICE bool gave_up() const { return polls_ == kGaveUp; }

 private:
  static constexpr uint32_t kGaveUp = ~0u;
  uint32_t polls_ = 0;
  Vigil vigil_;
};

// Rule 2, by one warp. Relaxed, as in `read_header`.
AFD_DEVICE void send_headers(const Endpoint& e, Cursor cursor, Header header) {
  for (int peer = lane(); peer < e.peers; peer += kLanes) {
    Header* to = e.outbox(peer, cursor).header;
    store_relaxed(&to->tokens_word, header.tokens_word);
    store_relaxed(&to->tag_word, header.tag_word);
  }
}

}  // namespace afd::gpu
