// One rank of the CPU backend: its window, its peers' windows, and the calls.
#pragma once

#include <memory>

#include "core/calls.h"
#include "core/rank.h"
#include "core/shared_memory.h"

namespace afd::cpu {

class Rank {
 public:
  // A fence costs a CPU next to nothing, so every row has a flag.
  static constexpr bool kHasSmallPath = false;
  struct Stream {};

  explicit Rank(const RankOptions& options);

  // What peers need to map this rank's window.
  std::string handle() const { return window_.path(); }
  void connect(const std::vector<std::string>& handles);
  // Mappings stay valid until the last call that uses them returns, so there is nothing to do early.
  void disconnect() {}
  Stats stats() const { return Stats::of(endpoint_, *control_); }
  const Endpoint& endpoint() const { return endpoint_; }

  void dispatch(Stream, const DispatchArgs& args);
  void receive(Stream, const ReceiveArgs& args);
  void reply(Stream, const ReplyArgs& args);
  void combine(Stream, const CombineArgs& args);
  void barrier(Stream);
  void copy(Stream, void* to, const void* from, size_t bytes);

 private:
  void wake_peers() const;

  SharedMemory board_, window_;
  std::vector<std::unique_ptr<SharedMemory>> mapped_;
  std::unique_ptr<Control> control_;
  Windows windows_{};
  Endpoint endpoint_;
};

}  // namespace afd::cpu
