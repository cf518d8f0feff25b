// What every kernel does first, and how it waits.
#pragma once

#include "core/faults.h"
#include "core/numbers.h"
#include "cuda/span.cuh"

namespace afd::gpu {

// The board is across PCIe, so a waiting thread looks at it only after this many looks at its data.
constexpr uint32_t kPollsPerVigil = 4096;

// A block's place in the sequence of exchanges. Making one only issues loads: the first question waits for them.
struct Turn {
  Cursor cursor;
  uint32_t gate;

  AFD_DEVICE Turn(const Endpoint& e, const Cursor* cursors)
      : cursor(bits_as<Cursor>(load16(cursors + block()))), gate(load_relaxed(&e.control->gate)) {}

  // Once the exchange has closed, its windows and board are gone and its control block may be another's.
  AFD_DEVICE bool working(const Endpoint& e) const { return gate == e.generation; }

  // Whether the call may go ahead. A call that is out of order fails the exchange.
  AFD_DEVICE bool admits(const Endpoint& e, bool in_order) const {
    if (working(e) && !in_order) fail_stale(e, cursor.sequence);
    return working(e) && in_order;
  }

  // Advances this block's cursor, and a share of those of the blocks that this grid does not have. Kernels do this
  // when no one waits for them: last if they send, and first if they wait.
  // Gives whether the whole block was admitted, as another block may fail the exchange between two warps' looks.
  AFD_DEVICE bool advance(const Endpoint& e, Cursor* cursors, bool admitted) const {
    admitted = __syncthreads_and(admitted);  // and every warp has read the old cursor
    if (admitted && warp() == 1) {
      AFD_ROLLED for (int b = block() + lane() * blocks(); b < e.blocks; b += kLanes * blocks()) cursors[b] =
          cursor.next(e.shape.depth);
    }
    return admitted;
  }
};

AFD_DEVICE uint64_t finished_exchanges(const Endpoint& e) { return bits_as<uint64_t>(load8(e.control->finished)); }

// Whether `arrived` came true. If not, the exchange has failed. `peer` counts from the first of the other role, and
// `arrived` may change it.
template <class Arrived>
AFD_DEVICE bool wait(const Endpoint& e, const int& peer, Cursor cursor, Arrived arrived) {
  Vigil vigil;
  AFD_ROLLED for (uint32_t polls = 1; !arrived(); ++polls) {
    if (__builtin_expect(polls % kPollsPerVigil != 0, true)) continue;
    vigil = keep_vigil(e, vigil, e.first_peer + peer, cursor.sequence, now_ns());
    if (vigil.over) return false;
  }
  return true;
}

// Acquire: pairs with the fence in `send_in_waves`, and makes the row visible.
AFD_DEVICE bool wait_for_flag(const Endpoint& e, int peer, Cursor cursor, int token) {
  const uint64_t* flag = e.inbox(peer, cursor).flags + token;
  return wait(e, peer, cursor, [&] { return load_acquire(flag) == cursor.flag(); });
}

// Relaxed: each word carries its stamp, and a header vouches for no other data.
AFD_DEVICE Header read_header(const Header* from) { return bits_as<Header>(load_shared_pair(from)); }

// Rule 2. Block 0 keeps the time for the statistics.
AFD_DEVICE bool wait_for_header(const Endpoint& e, int peer, Cursor cursor, Header& header) {
  const Header* from = e.inbox(peer, cursor).header;
  uint64_t* waited = block() == 0 ? &e.control->waited_ns[peer] : nullptr;
  const uint64_t start = now_ns();
  uint64_t last_look = start;
  const bool arrived = wait(e, peer, cursor, [&] {
    header = read_header(from);
    last_look = now_ns();  // while the load is in flight
    return header.belongs_to(cursor.sequence);
  });
  if (waited) tally(waited, last_look - start);
  return arrived;
}

// Rule 2, by one warp. Relaxed, as in `read_header`.
AFD_DEVICE void send_headers(const Endpoint& e, Cursor cursor, Header header) {
  AFD_ROLLED for (int peer = lane(); peer < e.peers; peer += kLanes) {
    store_shared_pair(e.outbox(peer, cursor).header, bits_as<ulonglong2>(header));
  }
}

}  // namespace afd::gpu
