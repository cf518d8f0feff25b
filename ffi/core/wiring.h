// Where each wire's buffers are, in an exchange that spans hosts. Every rank works out the same places.
#pragma once

#include <array>
#include <vector>

#include "core/dock.h"
#include "core/rank.h"

namespace afd {

class Wiring {
 public:
  // With no pairings, the exchange is within one host.
  Wiring(const Shape& shape, const std::vector<Pairing>& pairings, bool has_small_path) : shape_(shape) {
    for (int r = 0; r < shape.ranks(); ++r) {
      const bool has_mailboxes = shape.is_ffn(r) || pairings.empty();
      sizes_[r].window = has_mailboxes ? window_bytes(shape, shape.is_ffn(r), has_small_path) : sizeof(WindowHead);
    }
    const size_t mailbox_bytes = Layout::towards(false, shape, has_small_path).mailbox_bytes;
    for (const Pairing& pairing : pairings)
      lines_.push_back({pairing,
                        {place(pairing.attention, pairing.near, 0),
                         place(pairing.gateway, pairing.near, count_of(pairing.members) * mailbox_bytes)}});
  }

  struct Sizes {
    size_t window = 0, marks = 0, cargo = 0;
  };
  Sizes sizes(int rank) const { return sizes_[rank]; }
  bool spans_hosts() const { return !lines_.empty(); }

  // `allocate(bytes, is_cargo)` gives a Dock::Memory. Null if the rank has no wire to another host.
  template <class Allocate>
  std::shared_ptr<Dock> make_dock(const RankOptions& options, Allocate allocate) const {
    const int rank = options.rank;
    if (!sizes_[rank].cargo) return nullptr;
    const auto dock = std::make_shared<Dock>(shape_, rank, options.first_sequence, allocate(sizes_[rank].marks, false),
                                             allocate(sizes_[rank].cargo, true));
    for (const Line& line : lines_)
      if (line.ends_at(rank) && !line.pairing.near) dock->wires.push_back(far_wire(line, *dock));
    return dock;
  }

  // Fills in the switchboard, and points an FFN rank's replies at the gateways.
  Relay connect(Endpoint& e, Switchboard& board, const Windows& windows, const Dock* dock) const {
    const bool ffn = shape_.is_ffn(e.rank);
    Relay relay{0, true, Parcels::towards(!ffn, shape_), Parcels::towards(ffn, shape_)};
    e.window = windows.of[e.rank];
    std::copy_n(windows.of + shape_.attention, shape_.ffn, board.ffn_windows);
    for (const Line& line : lines_) {
      const auto [attention, gateway, members, near] = line.pairing;
      if (line.ends_at(e.rank)) {
        Wire& wire = board.wires[relay.wires++] = near ? near_wire(line, ffn, windows) : far_wire(line, *dock);
        relay.all_staged &= wire.staged;
        wire.ledgers = reinterpret_cast<uint64_t*>(e.window + line.ends[ffn].ledgers);
        wire.replies = e.window + line.ends[ffn].replies;
      }
      if (const int member = e.rank - shape_.attention; ffn && members >> member & 1) {
        Wire at_gateway{};
        at_gateway.replies = windows.of[gateway] + line.ends[true].replies, at_gateway.members = members;
        e.mailboxes[attention] = at_gateway.replies_of(member, e.out);
        if (gateway != e.rank) board.stand_ins[attention] = gateway;
      }
    }
    return relay;
  }

  // Where each attention rank's parcels for an FFN rank land, if each dock's cargo follows its rank's window.
  std::array<char*, kMaxRanks> parcels_for(int rank, const Windows& windows) const {
    std::array<char*, kMaxRanks> rings{};
    for (const auto& [pairing, ends] : lines_) {
      if (!shape_.is_ffn(rank) || !(pairing.members >> (rank - shape_.attention) & 1)) continue;
      rings[pairing.attention] =
          windows.of[pairing.gateway] + (pairing.near ? 0 : sizes_[pairing.gateway].window) + ends[true].in;
    }
    return rings;
  }

 private:
  // Offsets. Those of a near wire are all in the window, and it has no `out` or `bells` of its own.
  struct End {
    size_t ledgers, replies, in, flags, out, bells;
  };
  struct Line {
    Pairing pairing;
    End ends[2];  // by whether it is the FFN end

    bool ends_at(int rank) const { return rank == pairing.attention || rank == pairing.gateway; }
  };

  End place(int rank, bool near, size_t reply_bytes) {
    const auto take = [](size_t& used, size_t bytes) {
      return (used += round_up(bytes, kLine)) - round_up(bytes, kLine);
    };
    const bool ffn = shape_.is_ffn(rank);
    const size_t depth = shape_.depth, mark_bytes = 8 * (depth + 1);  // the last mark is the benchmark's
    Sizes& used = sizes_[rank];
    End end{};
    end.ledgers = take(used.window, depth * 8 * Ledger::words_for(shape_));
    end.replies = take(used.window, reply_bytes);
    end.in = take(near ? used.window : used.cargo, depth * Parcels::towards(ffn, shape_).parcel_bytes);
    end.flags = take(near ? used.window : used.marks, mark_bytes);
    if (near) return end;
    end.out = take(used.cargo, depth * Parcels::towards(!ffn, shape_).parcel_bytes);
    end.bells = take(used.marks, mark_bytes);
    return end;
  }

  static Wire wire(const Line& line, bool ffn, char* out, char* in, char* bells, char* flags, bool staged) {
    const auto [attention, gateway, members, near] = line.pairing;
    const auto marks = [](char* at) { return reinterpret_cast<uint64_t*>(at); };
    return {out, in, marks(bells), marks(flags), nullptr, nullptr, members, ffn ? attention : gateway, near, staged};
  }

  static Wire near_wire(const Line& line, bool ffn, const Windows& windows) {
    char* const window[2] = {windows.of[line.pairing.attention], windows.of[line.pairing.gateway]};
    const End &here = line.ends[ffn], &there = line.ends[!ffn];
    return wire(line, ffn, window[!ffn] + there.in, window[ffn] + here.in, window[!ffn] + there.flags,
                window[ffn] + here.flags, false);
  }

  Wire far_wire(const Line& line, const Dock& dock) const {
    const bool ffn = shape_.is_ffn(dock.rank);
    const End& here = line.ends[ffn];
    char *cargo = dock.cargo.data.get(), *marks = dock.marks.data.get();
    return wire(line, ffn, cargo + here.out, cargo + here.in, marks + here.bells, marks + here.flags,
                dock.cargo.staged);
  }

  Shape shape_;
  std::array<Sizes, 2 * kMaxRanks> sizes_;
  std::vector<Line> lines_;
};

}  // namespace afd
