// How kernels report faults, and when a wait gives up.
#pragma once

#include "core/calls.h"
#include "core/endpoint.h"

namespace afd {

// Fails the exchange for good. Waiting peers see it on the board; this rank sends nothing more.
AFD_INLINE void fail(const Endpoint& e, const Fault& fault) {
  if (!claim(&e.control->failed, 1)) return;
  RankStatus& status = e.board->ranks[e.rank];
  status.kernel_fault = fault;
  store_release(&status.has_kernel_fault, 1);  // release: publishes the record
  if (fault.kind != FaultKind::kReleased) e.board->nominate(Board::fault_id(e.rank, false));
}

// A call came out of turn, so the program has used an old link.
AFD_INLINE void fail_stale(const Endpoint& e, uint64_t sequence) {
  fail(e, {FaultKind::kStaleLink, e.rank, 0, 0, sequence});
}

// Leaves the exchange working. One report stands for all invalid routes until the host has taken it.
AFD_INLINE void report_route(const Endpoint& e, const RouteFault& fault) {
  RankStatus& status = e.board->ranks[e.rank];
  // Acquire: the host has finished reading the last record.
  if (load_acquire(&status.has_route_fault)) return;
  if (!claim(&e.control->route_claim, Header::stamp(fault.sequence))) return;
  status.route_fault = fault;
  store_release(&status.has_route_fault, 1);  // release: publishes the record
}

// What one sender's header must satisfy. `first` is the header of sender 0.
AFD_INLINE Fault check_header(const ReceiveArgs& args, int sender, Header header, Header first, int32_t tag,
                              uint64_t sequence) {
  if (static_cast<uint32_t>(header.tokens()) > static_cast<uint32_t>(args.tokens))
    return {FaultKind::kTooManyTokens, sender, header.tokens(), args.tokens, sequence};
  if (args.tag.given && header.tag() != tag) return {FaultKind::kWrongTag, sender, header.tag(), tag, sequence};
  if (header.tag() != first.tag()) return {FaultKind::kTagsDiffer, sender, header.tag(), first.tag(), sequence};
  return {};
}

// The memory of one long wait. The waiter looks at its data between calls of `give_up`.
struct Vigil {
  uint32_t since_ms = 0;
  int32_t closed_peer = -1;

  // `peer` is numbered through both roles.
  AFD_INLINE bool give_up(const Endpoint& e, int peer, uint64_t sequence, uint64_t now_ns) {
    const uint32_t now_ms = static_cast<uint32_t>(now_ns / 1000000) | 1;
    if (!since_ms) since_ms = now_ms;
    store_relaxed(&e.board->ranks[e.rank].waiting_at, now_ms);
    FaultKind kind = FaultKind::kNone;
    if (load_relaxed(&e.board->first_fault)) {
      kind = FaultKind::kReleased;
    } else if (closed_peer == peer) {
      kind = FaultKind::kPeerClosed;
    } else if (now_ms - since_ms > e.timeout_ms) {
      kind = FaultKind::kTimeout;
    } else if (load_acquire(&e.board->ranks[peer].closed)) {
      // Acquire: all that the peer sent is now visible, so one more look settles whether it closed early.
      closed_peer = peer;
    }
    if (kind == FaultKind::kNone) return false;
    fail(e, {kind, peer, 0, 0, sequence});
    return true;
  }
};

}  // namespace afd
