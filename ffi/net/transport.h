// One-sided writes from a rank's dock into its peers' docks, on UCX.
#pragma once

#include <algorithm>
#include <cstring>
#include <future>
#include <optional>

#include "net/letters.h"
#include "net/ucx.h"

namespace afd::net {

class Transport : public Worker {
 public:
  Transport() : Worker(UCP_FEATURE_RMA | UCP_FEATURE_AM) {
    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.arg = this;
    handler.cb = [](void* self, const void* head, size_t head_bytes, void* body, size_t bytes,
                    const ucp_am_recv_param_t* how) {
      Envelope envelope;
      if (head_bytes != sizeof envelope || how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) return UCS_OK;
      memcpy(&envelope, head, sizeof envelope);
      if (auto& letterbox = static_cast<Transport*>(self)->letterbox_)
        letterbox->take(envelope, static_cast<const char*>(body), bytes);
      return UCS_OK;
    };
    check(ucp_worker_set_am_recv_handler(worker_, &handler), "listen for messages");
  }

  ~Transport() {
    disconnect();
    for (auto& [_, target] : targets_)
      for (const Place& place : {target.cargo, target.marks})
        if (place.key) ucp_rkey_destroy(place.key);
    for (const ucp_mem_h memory : {cargo_, marks_})
      if (memory) ucp_mem_unmap(context_.get(), memory);
  }

  // Registers the dock. Gives each peer what it needs to `aim` here: a berth, and then the two keys.
  std::map<int, std::string> expose(std::shared_ptr<Dock> dock) {
    dock_ = dock;
    // On a thread of its own, since UCX needs the rank's GPU to be the current one.
    const std::string cargo_key =
        std::async(std::launch::async, [&] { return dock->adopt_thread(), map(dock->cargo, cargo_); }).get();
    const std::string marks_key = map(dock->marks, marks_);
    const auto chosen = ways();
    const auto is_tcp = [](const auto& way) { return way.first == "tcp"; };
    if (!dock->cargo.on_gpu && !chosen.empty() && std::ranges::all_of(chosen, is_tcp)) letterbox_.emplace(*dock);
    std::map<int, std::string> berths;
    for (const Wire& wire : dock->wires) {
      const Berth berth{reinterpret_cast<uint64_t>(wire.in), reinterpret_cast<uint64_t>(wire.flags),
                        uint32_t(cargo_key.size()), letterbox_.has_value()};
      berths[wire.peer] = std::string(reinterpret_cast<const char*>(&berth), sizeof berth) + cargo_key + marks_key;
    }
    return berths;
  }

  void aim(int peer, const std::string& exposed) {
    const std::string keys = exposed.substr(sizeof(Berth));
    Berth berth;
    memcpy(&berth, exposed.data(), sizeof berth);
    Target& target = targets_[peer] = {{berth.cargo}, {berth.marks}, berth.takes_letters && letterbox_};
    check(ucp_ep_rkey_unpack(endpoint(peer), keys.data(), &target.cargo.key), "read a peer's key");
    check(ucp_ep_rkey_unpack(endpoint(peer), &keys.at(berth.cargo_key_bytes), &target.marks.key), "read a peer's key");
  }

  bool takes_letters(const Wire& wire) const { return targets_.at(wire.peer).takes_letters; }

  void send_letter(const Wire& wire, size_t at, size_t bytes, const Envelope& envelope) {
    send_to(wire.peer, {reinterpret_cast<const char*>(&envelope), sizeof envelope},
            [&](ucp_ep_h endpoint, ucp_request_param_t& parameters, std::string& head) {
              parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
              parameters.flags = UCP_AM_SEND_FLAG_EAGER;
              parameters.memory_type = UCS_MEMORY_TYPE_HOST;
              return ucp_am_send_nbx(endpoint, 0, head.data(), head.size(), wire.out + at, bytes, &parameters);
            });
  }

  // From `out` of this end to `in` of the other.
  void put(const Wire& wire, size_t at, size_t bytes) {
    const Place to = targets_.at(wire.peer).cargo;
    send_to(wire.peer, {}, [&](ucp_ep_h endpoint, ucp_request_param_t& parameters, auto&) {
      parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
      parameters.memh = cargo_;
      parameters.memory_type = type_of(dock_->cargo);
      return ucp_put_nbx(endpoint, wire.out + at, bytes, to.address + at, to.key, &parameters);
    });
  }

  // What is put on a wire after this lands after what was put before it.
  void fence() { ucp_worker_fence(worker_); }

  void flag(const Wire& wire, int slot, uint64_t word) {
    const Place to = targets_.at(wire.peer).marks;
    send_to(wire.peer, {reinterpret_cast<char*>(&word), sizeof word},
            [&](ucp_ep_h endpoint, ucp_request_param_t& parameters, std::string& copy) {
              parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
              parameters.memory_type = UCS_MEMORY_TYPE_HOST;
              const uint64_t address = to.address + slot * sizeof word;
              return ucp_put_nbx(endpoint, copy.data(), sizeof word, address, to.key, &parameters);
            });
  }

 private:
  // Where a wire's other end takes parcels and flags.
  struct Berth {
    uint64_t cargo, marks;
    uint32_t cargo_key_bytes, takes_letters;
  };
  struct Place {
    uint64_t address;
    ucp_rkey_h key = nullptr;
  };
  struct Target {
    Place cargo, marks;
    bool takes_letters;
  };

  static ucs_memory_type_t type_of(const Dock::Memory& memory) {
    return memory.on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  }

  // Gives the key.
  std::string map(const Dock::Memory& memory, ucp_mem_h& handle) {
    ucp_mem_map_params_t wanted{};
    wanted.field_mask =
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    wanted.address = memory.data.get();
    wanted.length = memory.bytes;
    wanted.memory_type = type_of(memory);
    check(ucp_mem_map(context_.get(), &wanted, &handle),
          "register " + std::to_string(memory.bytes) + " bytes (lower capacity or depth, or " +
              (memory.on_gpu ? "set gpu_direct=False)" : "raise `ulimit -l`)"));
    void* key;
    size_t bytes;
    check(ucp_rkey_pack(context_.get(), handle, &key, &bytes), "make a key");
    const std::string copy(static_cast<char*>(key), bytes);
    ucp_rkey_buffer_release(key);
    return copy;
  }

  std::shared_ptr<Dock> dock_;
  ucp_mem_h cargo_ = nullptr, marks_ = nullptr;
  std::map<int, Target> targets_;
  std::optional<Letterbox> letterbox_;  // if this end takes letters
};

}  // namespace afd::net
