// Over TCP, each put is a message and an answer. So a parcel may go in letters instead: messages that each hold a
// run of its bytes, and from which the receiver works out the flag for itself.
#pragma once

#include <algorithm>
#include <map>

#include "core/dock.h"
#include "net/caches.h"

namespace afd::net {

// A parcel's first letter is short, so that the receiver starts early. Each costs a system call at both ends, so later
// ones are twice all before them. The longest still fits in one of UCX's segments, as _network.py sets them.
constexpr size_t kShortLetter = 70 << 10, kLongestLetter = 250 << 10;

// The length of the letter that starts at `at`, with the bytes up to `end` shared out evenly.
inline size_t letter_bytes(size_t at, size_t end) {
  const size_t left = end - at, most = std::clamp(2 * at, kShortLetter, kLongestLetter);
  return left <= most ? left : round_up(left / ceil_div(left, most), kLine);
}

struct Envelope {
  uint32_t sender, slot;
  uint64_t at;  // of the run, in the parcel
  Mark mark;    // the doorbell that the run is part of
};

// Puts parcels together from their letters, in whatever order those come.
class Letterbox {
 public:
  explicit Letterbox(const Dock& dock)
      : in_(Parcels::towards(dock.shape.is_ffn(dock.rank), dock.shape)), staged_(dock.cargo.staged) {
    for (const Wire& wire : dock.wires)
      for (int slot = 0; slot < dock.shape.depth; ++slot)
        piles_[{wire.peer, slot}] = {wire.in + slot * in_.parcel_bytes, wire.flags + slot};
  }

  // A run that is out of bounds becomes a count that the rank will refuse.
  void take(const Envelope& envelope, const char* run, size_t bytes) {
    const auto found = piles_.find({envelope.sender, envelope.slot});
    if (found == piles_.end()) return;
    Pile& pile = found->second;
    const size_t end = in_.bytes(envelope.mark.records());
    if (end > in_.parcel_bytes || bytes > end || envelope.at > end - bytes) {
      pile.furthest = SIZE_MAX;  // a gap that no later letter closes
      return store_release(pile.flag, envelope.mark.word | UINT32_MAX);
    }
    pile.latest.word = std::max(pile.latest.word, envelope.mark.word);
    size_t done = 0;
    do {
      const size_t step = std::min(bytes - done, kStep);
      if (char* to = pile.parcel + envelope.at + done; staged_) {
        copy_past_cache(to, run + done, step);
      } else {
        std::copy_n(run + done, step, to);
      }
      done += step;
      land(pile, envelope.at + done, step);
    } while (done < bytes);
  }

 private:
  // The flag goes up after each this many bytes, so that the rank reads them while the rest are copied.
  static constexpr size_t kStep = 64 << 10;

  struct Pile {
    char* parcel;
    uint64_t* flag;
    Mark latest{0};
    size_t landed = 0, furthest = 0;  // they are equal while there is no gap
  };

  void land(Pile& pile, size_t end, size_t bytes) const {
    pile.landed += bytes;
    pile.furthest = std::max(pile.furthest, end);
    if (pile.landed != pile.furthest || pile.landed < in_.bytes(0)) return;
    const Mark mark = pile.latest.up_to((pile.landed - in_.head_bytes) / in_.record_bytes);
    store_release(pile.flag, mark.word);  // release: publishes the records
    if (mark.is_last()) pile = {pile.parcel, pile.flag};
  }

  const Parcels in_;
  const bool staged_;
  std::map<std::pair<uint32_t, uint32_t>, Pile> piles_;  // by sender and slot
};

}  // namespace afd::net
