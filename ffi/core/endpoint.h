// One rank's view of an exchange, as its kernels get it.
#pragma once

#include "core/board.h"
#include "core/parcel.h"

namespace afd {

// What changes from call to call. It lives beside the kernels, because a replayed graph runs no host code.
struct Control {
  uint32_t gate;  // the endpoint's generation, until the exchange fails or closes
  uint32_t route_claim;
  // One copy for each block, which reads and advances its own with no atomic and no grid-wide wait.
  Cursor started[kMaxBlocks];   // by dispatch or receive
  Cursor finished[kMaxBlocks];  // by combine or reply
  Cursor gathered[kMaxBlocks];  // by a gateway on a GPU, where that overlaps reply
  int64_t barriers;
  uint64_t waited_ns[kMaxRanks];
  uint64_t expert_tokens[kMaxExperts];
  Switchboard switchboard;

  void open(uint32_t generation, uint64_t sequence) {
    gate = generation;
    for (int b = 0; b < kMaxBlocks; ++b) started[b] = finished[b] = gathered[b] = {sequence, 0, 0};
  }
};

// Peers are the ranks of the other role, numbered from 0. What a sender needs comes first, since on a GPU each line
// of a kernel's parameters is a cache miss.
struct Endpoint {
  Control* control;
  uint32_t generation;  // never 0
  int32_t peers, local_experts;
  Shape shape;
  Layout out;
  char* mailboxes[kMaxRanks];  // this rank's, in each peer's window
  char* window;
  Layout in;
  int32_t rank, first_peer;
  int32_t blocks;  // the most that a kernel may use
  Board* board;
  uint64_t timeout_ms;
  uint64_t awake_ns;  // how long a CPU rank yields before it sleeps

  static Endpoint of(const Shape& shape, int rank, double timeout_seconds, bool has_small_path) {
    const bool ffn = shape.is_ffn(rank);
    Endpoint e{};
    e.rank = rank;
    e.peers = ffn ? shape.attention : shape.ffn;
    e.first_peer = ffn ? 0 : shape.attention;
    e.local_experts = shape.local_experts();
    e.generation = e.blocks = 1;
    e.shape = shape;
    e.in = Layout::towards(ffn, shape, has_small_path);
    e.out = Layout::towards(!ffn, shape, has_small_path);
    e.timeout_ms = timeout_seconds * 1e3;
    return e;
  }

  // `windows` has every rank's, as mapped here.
  void connect(char* const* windows) {
    window = windows[rank];
    const int index = shape.is_ffn(rank) ? rank - shape.attention : rank;
    for (int p = 0; p < peers; ++p) mailboxes[p] = windows[first_peer + p] + out.mailbox_at(index);
  }

  AFD_INLINE char* mailbox_of(int peer) const { return window + in.mailbox_at(peer); }
  AFD_INLINE Box inbox(int peer, Cursor cursor) const { return in.box(mailbox_of(peer), cursor); }
  AFD_INLINE Box outbox(int peer, Cursor cursor) const { return out.box(mailboxes[peer], cursor); }
};

}  // namespace afd
