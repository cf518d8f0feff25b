// A transport that does to a courier's writes all that its fences allow, which TCP never would. It delays them, cuts
// puts into pieces, lands those in any order, reads their bytes as late as it can, and writes flags a byte at a time.
#pragma once

#include <sched.h>

#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <utility>

#include "net/letters.h"

// What a bad network does on top of that.
enum class Mischief { kNone, kIgnoreFences, kCount, kStamp, kTokens, kWildId, kRepeatedId, kLetterSize, kReplyCount };

class Double {
 public:
  using Docks = std::vector<std::shared_ptr<afd::Dock>>;  // by rank

  Double(const Docks& docks, int rank, Mischief mischief)
      : shape_(docks[rank]->shape), from_ffn_(shape_.is_ffn(rank)), mischief_(mischief), random_(rank) {
    for (const afd::Wire& here : docks[rank]->wires)
      for (const afd::Wire& there : docks[here.peer]->wires)
        if (there.peer == rank)
          lanes_.emplace(here.peer, Lane{here.out, there.in, there.flags, afd::net::Letterbox(*docks[here.peer])});
  }

  bool takes_letters(const afd::Wire&) {
    return mischief_ == Mischief::kLetterSize || (mischief_ == Mischief::kNone && random_() % 2);
  }

  void send_letter(const afd::Wire& wire, size_t at, size_t bytes, const afd::net::Envelope& envelope) {
    if (mischief_ == Mischief::kLetterSize) bytes += size_t{1} << 40;
    Lane& lane = lanes_.at(wire.peer);
    lane.add([=, &lane] { lane.letterbox.take(envelope, lane.out + at, bytes); });
  }

  void put(const afd::Wire& wire, size_t at, size_t bytes) {
    Lane& lane = lanes_.at(wire.peer);
    garble_parcel(lane.out + at, bytes);
    for (size_t piece; bytes; at += piece, bytes -= piece) {
      piece = std::min(bytes, 1 + random_() % (bytes / 2 + 64));
      lane.add([&lane, at, piece] { memcpy(lane.in + at, lane.out + at, piece); });
    }
  }

  void fence() {
    if (mischief_ == Mischief::kIgnoreFences) return;
    for (auto& [_, lane] : lanes_) lane.fenced = true;
  }

  void flag(const afd::Wire& wire, int slot, uint64_t word) {
    if (mischief_ == Mischief::kCount && !from_ffn_) word |= 1u << 31;
    if (mischief_ == Mischief::kReplyCount && from_ffn_) word += wire.peer ? 1 : -1;
    Lane& lane = lanes_.at(wire.peer);
    lane.add([flag = lane.flags + slot, word] {
      for (uint64_t mask = 0xff; mask; mask <<= 8) {
        afd::store_release(flag, (afd::load_relaxed(flag) & ~mask) | (word & mask));
        sched_yield();
      }
    });
  }

  // Lands one write, or dawdles.
  bool progress() {
    auto& groups = std::next(lanes_.begin(), random_() % lanes_.size())->second.groups;
    if (groups.empty()) return false;
    if (random_() % 16 == 0) return usleep(random_() % 200), false;
    auto& writes = groups.front();
    std::swap(writes[random_() % writes.size()], writes.back());
    writes.back()();
    writes.pop_back();
    if (writes.empty()) groups.pop_front();
    return true;
  }

  // Like an RDMA write, one from here wakes no one.
  int arm() const { return settled() ? silence_.fd() : -1; }
  void flush() {}
  bool settled() const {
    return std::ranges::all_of(lanes_, [](const auto& entry) { return entry.second.groups.empty(); });
  }

 private:
  struct Lane {
    char *out, *in;
    uint64_t* flags;
    afd::net::Letterbox letterbox;
    std::deque<std::vector<std::function<void()>>> groups = {};  // of writes, with a fence between each two
    bool fenced = false;

    void add(std::function<void()> write) {
      if (std::exchange(fenced, false) || groups.empty()) groups.emplace_back();
      groups.back().push_back(write);
    }
  };

  // It must come in one put, and have a record.
  void garble_parcel(char* parcel, size_t bytes) const {
    if (from_ffn_) return;
    const afd::Parcels parcels = afd::Parcels::towards(true, shape_);
    const auto header = [&] { return reinterpret_cast<afd::Header*>(parcel); };
    const auto last_ids = [&] { return parcels.ids(parcel + bytes - parcels.record_bytes); };
    if (mischief_ == Mischief::kStamp) header()->tag_word ^= 1ull << 32;
    if (mischief_ == Mischief::kTokens) header()->tokens_word |= 1u << 31;
    if (mischief_ == Mischief::kWildId) last_ids()[1] = shape_.num_experts;
    if (mischief_ == Mischief::kRepeatedId) last_ids()[0] = last_ids()[1] = 1;
  }

  const afd::Shape shape_;
  const bool from_ffn_;
  const Mischief mischief_;
  std::mt19937 random_;
  std::map<int, Lane> lanes_;  // by peer
  afd::Alarm silence_;
};
