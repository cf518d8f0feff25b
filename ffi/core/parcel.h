// What travels on a wire, in an exchange that spans hosts. docs/protocol.md has the picture.
#pragma once

#include "core/calls.h"
#include "core/layout.h"

namespace afd {

// How much of a parcel is there. A sender stores it as its doorbell, and it reaches the receiver as a flag.
// The count is in the low half, so a mark that is written a byte at a time never claims too much.
struct Mark {
  uint64_t word;

  AFD_INLINE static Mark of(uint64_t sequence, uint32_t records, bool last) {
    return {uint64_t{Header::stamp(2 * sequence + last)} << 32 | records};
  }
  AFD_INLINE bool belongs_to(uint64_t sequence) const { return (word >> 32 | 1) == Header::stamp(2 * sequence + 1); }
  AFD_INLINE uint32_t records() const { return word; }
  AFD_INLINE bool is_last() const { return word >> 32 & 1; }

  // Whether that record has come, or never will.
  AFD_INLINE bool settles(uint64_t sequence, uint32_t record) const {
    return belongs_to(sequence) && (is_last() || records() > record);
  }
  // Whether it can be a mark of a parcel of this many records.
  AFD_INLINE bool suits(uint64_t total) const { return is_last() ? records() == total : records() <= total; }
  // The mark of its first records.
  AFD_INLINE Mark up_to(uint32_t count) const { return count == records() ? *this : Mark{word >> 33 << 33 | count}; }
};

// The layout of a ring of parcels. A parcel has a record for each token that takes the wire, in token order, so its
// live bytes are one run. Towards FFN ranks it starts with the header, and each record ends with the token's route.
// Records share no line, since a GPU's reads of one line across PCIe take turns.
struct Parcels {
  int32_t head_bytes, ids_at, weights_at, record_bytes;
  size_t parcel_bytes;

  static Parcels towards(bool ffn, const Shape& shape) {
    const Layout row = Layout::towards(ffn, shape, false);
    const int route_bytes = ffn ? 4 * shape.top_k : 0;
    Parcels p{};
    p.head_bytes = ffn ? kLine : 0;
    p.ids_at = row.scales_at() + 4 * row.scales;
    p.weights_at = p.ids_at + route_bytes;
    p.record_bytes = round_up<int>(p.weights_at + route_bytes, kLine);
    p.parcel_bytes = p.bytes(shape.capacity);
    return p;
  }

  AFD_INLINE size_t bytes(uint32_t records) const { return head_bytes + size_t{records} * record_bytes; }
  AFD_INLINE size_t at(Cursor cursor) const { return cursor.row_slot * parcel_bytes; }
  AFD_INLINE Header* header(char* ring, Cursor cursor) const { return reinterpret_cast<Header*>(ring + at(cursor)); }
  AFD_INLINE char* record(char* ring, Cursor cursor, uint32_t index) const { return ring + at(cursor) + bytes(index); }
  AFD_INLINE int32_t* ids(char* record) const { return reinterpret_cast<int32_t*>(record + ids_at); }
  AFD_INLINE uint32_t* weights(char* record) const { return reinterpret_cast<uint32_t*>(record + weights_at); }
};

// What one end of a wire notes in its first call for its second.
struct Ledger {
  uint64_t* words;

  AFD_INLINE static size_t words_for(const Shape& shape) { return 1 + size_t(shape.capacity); }
  AFD_INLINE uint64_t& records() const { return words[0]; }
  AFD_INLINE uint64_t& record_of(int token) const { return words[1 + token]; }      // at the attention rank
  AFD_INLINE RankSet& destinations(int record) const { return words[1 + record]; }  // at the gateway
};

// One end of a wire. It joins an attention rank to a gateway: the FFN rank that stands in for it before the members.
// Within a host, `out` and `bells` are the other end's `in` and `flags`. Between hosts, a courier mirrors them there.
struct Wire {
  char *out, *in;
  uint64_t *bells, *flags;  // a mark for each parcel of the ring
  uint64_t* ledgers;
  char* replies;  // at the gateway: a mailbox for each member
  RankSet members;
  int32_t peer;       // numbered through both roles
  bool near, staged;  // as in Pairing and Dock::Memory

  AFD_INLINE bool carries(RankSet destinations) const {
    return destinations != kInvalidRoute && destinations & members;
  }
  AFD_INLINE Ledger ledger(const Shape& shape, Cursor cursor) const {
    return {ledgers + cursor.row_slot * Ledger::words_for(shape)};
  }
  // Acquire: pairs with the release of the doorbell, and makes the records visible.
  AFD_INLINE Mark arrived(Cursor cursor) const { return {load_acquire(flags + cursor.row_slot)}; }
  AFD_INLINE char* replies_of(int member, const Layout& layout) const {
    return replies + count_of(members & ((RankSet{1} << member) - 1)) * layout.mailbox_bytes;
  }
};

// A rank's wires. It is too big for a kernel's parameters, so it lives in the control block.
struct Switchboard {
  Wire wires[kMaxRanks];
  char* ffn_windows[kMaxRanks];
  uint64_t echoes[kMaxRanks];                            // of each wire's flag
  uint32_t finished_blocks[kMaxRanks][Plan::kMaxWaves];  // for each wire and wave
  uint8_t stand_ins[2 * kMaxRanks];  // for each attention rank, its gateway to this rank if that is another, or 0
};

// What the kernels that serve wires need beside the endpoint.
struct Relay {
  int32_t wires;
  bool all_staged;
  Parcels out, in;
};

}  // namespace afd
