// The XLA FFI handlers, written once over a backend's Rank. Python has checked every shape and type.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "core/calls.h"
#include "core/endpoint.h"
#include "xla/ffi/api/ffi.h"

namespace afd {

namespace ffi = xla::ffi;

// The open ranks of this process. A program names its exchange and role, and XLA names the device.
template <class Rank>
class Registry {
 public:
  using Key = std::tuple<int64_t /*exchange*/, bool /*ffn*/, int32_t /*device*/>;

  static Registry& instance() {
    static auto* registry = new Registry;  // XLA's threads may outlive static destructors
    return *registry;
  }

  void add(Key key, std::shared_ptr<Rank> rank) {
    const std::lock_guard lock(mutex_);
    ranks_[key] = std::move(rank);
  }

  void remove(Key key) {
    const std::lock_guard lock(mutex_);
    ranks_.erase(key);
  }

  std::shared_ptr<Rank> find(Key key) {
    const std::lock_guard lock(mutex_);
    ++lookups_;
    const auto found = ranks_.find(key);
    return found == ranks_.end() ? nullptr : found->second;
  }

  // One for each call of a handler, so none for a graph that is replayed.
  uint64_t lookups() {
    const std::lock_guard lock(mutex_);
    return lookups_;
  }

 private:
  std::mutex mutex_;
  uint64_t lookups_ = 0;
  std::map<Key, std::shared_ptr<Rank>> ranks_;
};

// One custom call's buffers and attributes. Operand 0 and result 0 are the link, which only orders the calls.
struct Call {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  ffi::AnyBuffer operand(int i) const { return operands.get<ffi::AnyBuffer>(i).value(); }
  ffi::AnyBuffer result(int i) const { return *results.get<ffi::AnyBuffer>(i).value(); }
  template <class T>
  const T* in(int i) const {
    return static_cast<const T*>(operand(i).untyped_data());
  }
  template <class T>
  T* out(int i) const {
    return static_cast<T*>(result(i).untyped_data());
  }
  int32_t number(const char* name) const { return attributes.get<int64_t>(name).value(); }
  bool flag(const char* name) const { return attributes.get<bool>(name).value(); }

  // A traced tag is the last operand.
  Tag tag() const {
    if (flag("traced_tag")) return {in<int32_t>(operands.size() - 1), 0, true};
    return attributes.contains("tag") ? Tag{nullptr, number("tag"), true} : Tag{};
  }
};

template <class Rank, class StreamContext>
struct Handlers {
  using Stream = typename Rank::Stream;

  // (link, x, ids, weights, scales?, tag?) -> (link, ticket)
  static void dispatch(Rank& rank, Stream stream, const Call& call) {
    const ffi::AnyBuffer x = call.operand(1), ids = call.operand(2);
    const bool scaled = x.element_type() == ffi::DataType::F8E4M3FN;
    rank.dispatch(stream, {.tokens = static_cast<int32_t>(x.dimensions()[0]),
                           .quantize = rank.endpoint().shape.fp8 && !scaled,
                           .x = call.in<char>(1),
                           .scales = scaled ? call.in<uint32_t>(4) : nullptr,
                           .ids = {ids.untyped_data(), static_cast<int32_t>(ffi::ByteWidth(ids.element_type())),
                                   call.flag("signed_ids")},
                           .weights = call.in<uint32_t>(3),
                           .tag = call.tag(),
                           .ticket = {call.out<uint64_t>(1)}});
  }

  // (link, tag?) -> (link, plan, x, scales, group_sizes, counts, expert_ids, weights, tag)
  static void receive(Rank& rank, Stream stream, const Call& call) {
    const int32_t tokens = call.number("tokens");
    const bool by_token = call.flag("by_token");
    rank.receive(stream, {.tokens = tokens,
                          .rows = static_cast<int32_t>(call.result(2).dimensions()[0]),
                          .align = call.number("align"),
                          .by_token = by_token,
                          .tag = call.tag(),
                          .plan = Plan::at(call.out<void>(1), rank.endpoint().shape, tokens, by_token),
                          .x = call.out<char>(2),
                          .scales = call.out<uint32_t>(3),
                          .group_sizes = call.out<int32_t>(4),
                          .counts = call.out<int32_t>(5),
                          .expert_ids = call.out<int32_t>(6),
                          .weights = call.out<uint32_t>(7),
                          .tag_out = call.out<int32_t>(8)});
  }

  // (link, plan, y) -> link
  static void reply(Rank& rank, Stream stream, const Call& call) {
    const int32_t tokens = call.number("tokens");
    const bool by_token = call.flag("by_token");
    const Plan plan = Plan::at(call.operand(1).untyped_data(), rank.endpoint().shape, tokens, by_token);
    rank.reply(stream, {tokens, by_token, plan, call.in<char>(2)});
  }

  // (link, ticket) -> (link, y)
  static void combine(Rank& rank, Stream stream, const Call& call) {
    const Ticket ticket{static_cast<uint64_t*>(call.operand(1).untyped_data())};
    rank.combine(stream, {static_cast<int32_t>(call.result(1).dimensions()[0]), ticket, call.out<char>(1)});
  }

  // link -> link
  static void barrier(Rank& rank, Stream stream, const Call&) { rank.barrier(stream); }

  // (link, x) -> (link, y)
  static void copy(Rank& rank, Stream stream, const Call& call) {
    rank.copy(stream, call.out<void>(1), call.in<void>(1), call.operand(1).size_bytes());
  }

  using Body = void (*)(Rank&, Stream, const Call&);

  // Faults go to the board, not here: an error from one rank would leave its peers in a collective for ever.
  template <Body kBody>
  static ffi::Error run(Stream stream, int32_t device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                        ffi::Dictionary attributes) {
    const Call call{operands, results, attributes};
    const auto rank = Registry<Rank>::instance().find({call.number("exchange"), call.flag("ffn"), device});
    if (!rank)
      return {ffi::ErrorCode::kFailedPrecondition,
              "afdep_jax: this program's exchange is closed, or the program runs on a device outside its role's mesh"};
    try {
      kBody(*rank, stream, call);
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("afdep_jax: ") + error.what());
    }
    return ffi::Error::Success();
  }

  template <Body kBody>
  static XLA_FFI_Error* entry(XLA_FFI_CallFrame* frame) {
    static auto* handler = ffi::Ffi::Bind()
                               .Ctx<StreamContext>()
                               .template Ctx<ffi::DeviceOrdinal>()
                               .RemainingArgs()
                               .RemainingRets()
                               .Attrs()
                               .To(run<kBody>, {ffi::Traits::kCmdBufferCompatible})
                               .release();
    return handler->Call(frame);
  }

  static std::map<std::string, XLA_FFI_Handler*> table() {
    return {{"dispatch", entry<dispatch>}, {"receive", entry<receive>}, {"reply", entry<reply>},
            {"combine", entry<combine>},   {"barrier", entry<barrier>}, {"copy", entry<copy>}};
  }
};

}  // namespace afd
