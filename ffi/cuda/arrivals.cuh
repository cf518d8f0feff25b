// How far each wire's parcel has come, so that a block reads early records while later ones travel.
#pragma once

#include "cuda/turn.cuh"

namespace afd::gpu {

// In shared memory. The block's last warp is its lookout, and tells the others what it sees.
class Arrivals {
 public:
  static constexpr int kMovers = kMostWarps - 1;
  static constexpr uint32_t kAll = ~0u;

  // Before a barrier.
  AFD_DEVICE void clear() {
    if (threadIdx.x < kMaxRanks) words_[threadIdx.x] = 0;
  }

  // By one thread of the lookout: announces each mark until the last, or until one is not `welcome`. Whether it got
  // as far as either, which is then in `mark`. The time counts against each of `peers`.
  template <class Welcome>
  AFD_DEVICE bool follow(const Endpoint& e, int w, const Wire& wire, RankSet peers, Cursor cursor, Mark& mark,
                         Welcome welcome) {
    const uint64_t start = now_ns();
    uint32_t records = 0;
    bool well;
    while ((well = wait_for_news(e, w, wire, cursor, records, mark)) && welcome(mark)) {
      if (!(well = check_wire(e, wire, cursor.sequence, mark.records() >= records))) break;
      records = mark.records();
      if (mark.is_last()) break;
      word(w).exchange(records, cuda::memory_order_release);  // release: passes the flag's acquire on
    }
    word(w).exchange(records | kOver, cuda::memory_order_release);
    const uint64_t waited = now_ns() - start;
    AFD_ROLLED while (blockIdx.x == 0 && peers) tally(&e.control->waited_ns[pop(peers)], waited);
    return well;
  }

  // How many records have come, once that is more than `records` or no more will.
  AFD_DEVICE uint32_t beyond(int w, uint32_t records) {
    uint32_t seen;
    AFD_ROLLED do seen = word(w).load(cuda::memory_order_acquire);
    while (seen < kOver && seen <= records);
    return seen & ~kOver;
  }

 private:
  static constexpr uint32_t kOver = 1u << 31;

  // Reads of one word across PCIe queue up, a microsecond each. So the crew's first block polls the flag and echoes it
  // in device memory. The others look at the flag itself only seldom, so as not to depend on that block.
  AFD_DEVICE static bool wait_for_news(const Endpoint& e, int w, const Wire& wire, Cursor cursor, uint32_t records,
                                       Mark& mark) {
    uint64_t* echo = &e.control->switchboard.echoes[w];
    uint32_t polls = 0;
    const bool came = wait(e, wire.peer - e.first_peer, cursor, [&] {
      const bool listens = blockIdx.x != 0 && ++polls % (kPollsPerVigil / 2) != 0;
      mark = listens ? Mark{load_acquire(echo)} : wire.arrived(cursor);
      return mark.settles(cursor.sequence, records);
    });
    // A release: passes the flag's acquire on.
    if (came && blockIdx.x == 0 && gridDim.x > 1) fence_device(), store_relaxed(echo, mark.word);
    return came;
  }

  // It is written with exchanges, since racecheck takes an atomic store for a plain one.
  AFD_DEVICE cuda::atomic_ref<uint32_t, cuda::thread_scope_block> word(int w) {
    return cuda::atomic_ref<uint32_t, cuda::thread_scope_block>(words_[w]);
  }

  uint32_t words_[kMaxRanks];
};

}  // namespace afd::gpu
