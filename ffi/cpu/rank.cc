#include "cpu/rank.h"

#include <cstring>

#include "cpu/wait.h"

namespace afd::cpu {

Rank::Rank(const RankOptions& o)
    : board_(o.board_path),
      window_(window_bytes(o.shape, o.shape.is_ffn(o.rank), kHasSmallPath)),
      control_(std::make_unique<Control>()),
      endpoint_(Endpoint::of(o.shape, o.rank, o.timeout_seconds, kHasSmallPath)) {
  control_->open(endpoint_.generation, o.first_sequence);
  endpoint_.control = control_.get();
  endpoint_.board = reinterpret_cast<Board*>(board_.data());
}

void Rank::connect(const std::vector<std::string>& handles) {
  for (size_t r = 0; r < handles.size(); ++r)
    windows_.of[r] = mapped_.emplace_back(std::make_unique<SharedMemory>(handles[r]))->data();
  endpoint_.connect(windows_.of);
}

void Rank::wake_peers() const {
  for (int p = 0; p < endpoint_.peers; ++p) wake(windows_.head(endpoint_.first_peer + p));
}

void Rank::barrier(Stream) {
  const Endpoint& e = endpoint_;
  const int64_t round = ++control_->barriers;
  for (int r = 0; r < e.shape.ranks(); ++r) {
    store_release(&windows_.head(r).barriers[e.rank], round);
    wake(windows_.head(r));
  }
  const int64_t* arrivals = windows_.head(e.rank).barriers;
  for (int r = 0; r < e.shape.ranks(); ++r)
    wait_for(e, r, control_->started[0].sequence, [&] { return load_acquire(&arrivals[r]) >= round; });
}

void Rank::copy(Stream, void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

}  // namespace afd::cpu
