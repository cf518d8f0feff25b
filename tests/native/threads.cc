// Drives a backend with no JAX: each rank is a thread, with a stream of its own on a GPU. This is the code path of
// one process with several GPUs, and it is small enough to run under sanitizers.
//
//   threads STEPS [serial] [hosts | unfenced]
//
//   serial     one call at a time, for tools that serialise kernels
//   hosts      the ranks are on several hosts, whose couriers use the transport in double.h
//   unfenced   the same, but it ignores fences, so this must fail
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "core/numbers.h"
#include "cpu/host_board.h"
#include "double.h"
#include "net/courier.h"
#include "platform.h"

namespace {

using namespace afd;

void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "wrong: %s\n", what);
  _exit(1);
}

// Small whole numbers, so that every sum is exact. Each block of columns has a 448, so FP8 is exact too.
float value(int step, int sender, int token, int column) {
  return column % kScaleColumns ? (step * 5 + sender * 3 + token * 7 + column) % 15 - 7 : 448;
}

constexpr int32_t kWildId = 1 << 30;

float weight(int token, int slot) { return (token + slot) % 3 + 1; }

// What the receivers leave too little room for.
enum class Lack { kNothing, kTokens, kRows };

struct Setting {
  Shape shape;
  std::string hosts = "";  // a digit for each rank, or none for one host
  bool hybrid = true;
  int num_sms = 8;
  Lack lack = Lack::kNothing;
  Mischief mischief = Mischief::kNone;

  FaultKind fault() const {
    if (mischief > Mischief::kIgnoreFences) return FaultKind::kGarbled;
    return std::array{FaultKind::kNone, FaultKind::kTooManyTokens, FaultKind::kTooManyRows}[int(lack)];
  }

  // As in _hosts.py. But gateways that wait for each other cannot run one call at a time, so then a host has one.
  std::vector<Pairing> pairings(bool serial) const {
    std::vector<Pairing> pairings;
    for (int a = 0; a < shape.attention && !hosts.empty(); ++a) {
      std::map<int, std::vector<int>> groups;
      for (int f = shape.attention; f < shape.ranks(); ++f)
        groups[hybrid && hosts[f] != hosts[a] ? hosts.find(hosts[f], shape.attention) : f].push_back(f);
      for (const auto& [first, ranks] : groups) {
        RankSet members = 0;
        for (const int f : ranks) members |= RankSet{1} << (f - shape.attention);
        pairings.push_back({a, ranks[serial ? 0 : a % ranks.size()], members, hosts[first] == hosts[a]});
      }
    }
    return pairings;
  }
};

struct Step {
  int number;
  Lack lack;
  bool fails;
  bool by_token;
  int align, bound;
  std::vector<std::vector<int32_t>> ids;  // for each sender

  Step(const Setting& setting, int number)
      : number(number),
        lack(setting.lack),
        fails(setting.fault() != FaultKind::kNone),
        by_token(number % 3 == 2),
        align(number % 3 == 1 ? 4 : 1) {
    const Shape& shape = setting.shape;
    std::mt19937 random(number);
    const int most = number % 2 ? shape.capacity : std::min(shape.capacity, 9);
    bound = number % 5 ? most : shape.capacity;
    std::vector<int32_t> experts(shape.num_experts + 2, -1);
    std::iota(experts.begin(), experts.end() - 2, 0);
    for (int a = 0; a < shape.attention; ++a) {
      ids.emplace_back();
      for (int t = fails || random() % 3 ? most : random() % (most + 1); t > 0; --t) {
        for (int k = 0; k < shape.top_k; ++k) std::swap(experts[k], experts[k + random() % (experts.size() - k)]);
        ids[a].insert(ids[a].end(), experts.begin(), experts.begin() + shape.top_k);
      }
      if (number % 4 == 3 && !ids[a].empty()) ids[a][random() % ids[a].size()] = kWildId;
    }
    if (lack == Lack::kTokens) bound = number % 4 < 2 ? most - 1 : 1;
  }
};

class Attention {
 public:
  Attention(Driver& driver, const Step& step)
      : d_(driver),
        shape_(d_.shape()),
        step_(step),
        sender_(d_.rank->endpoint().rank),
        ids_(step.ids[sender_]),
        tokens_(ids_.size() / shape_.top_k),
        x_(d_, tokens_ * shape_.hidden),
        y_(d_, tokens_ * shape_.hidden),
        weights_(d_, ids_.size()),
        device_ids_(d_, ids_.size()),
        ticket_(d_, Ticket::bytes(tokens_) / 8) {}

  void dispatch() {
    x_.fill([&](int i) { return value(step_.number, sender_, i / shape_.hidden, i % shape_.hidden); });
    weights_.fill([&](int i) { return bits_as<uint32_t>(weight(i / shape_.top_k, i % shape_.top_k)); });
    device_ids_.fill([&](int i) { return ids_[i]; });
    d_.rank->dispatch(d_.stream, {tokens_,
                                  shape_.fp8,
                                  x_.bytes(),
                                  nullptr,
                                  {device_ids_.data, 4, true},
                                  weights_.data,
                                  {nullptr, step_.number, true},
                                  {ticket_.data}});
  }

  void combine() {
    d_.rank->combine(d_.stream, {tokens_, {ticket_.data}, y_.bytes()});
    const std::vector<float> y = y_.read();
    for (int t = 0; t < tokens_; ++t) {
      const auto route = ids_.begin() + t * shape_.top_k;
      const bool lost = step_.fails || std::count(route, route + shape_.top_k, kWildId);
      float gain = 0;
      for (int k = 0; k < shape_.top_k; ++k) gain += weight(t, k) * (ids_[t * shape_.top_k + k] + 1);
      for (int c = 0; c < shape_.hidden; ++c)
        require(lost ? std::isnan(y[t * shape_.hidden + c])
                     : y[t * shape_.hidden + c] == gain * value(step_.number, sender_, t, c),
                "an output");
    }
  }

 private:
  Driver& d_;
  const Shape shape_;
  const Step step_;
  const int sender_;
  const std::vector<int32_t> ids_;
  const int tokens_;
  Buffer<float> x_, y_;
  Buffer<uint32_t> weights_;
  Buffer<int32_t> device_ids_;
  Buffer<uint64_t> ticket_;
};

float from_fp8(uint8_t byte) {
  const int exponent = byte >> 3 & 15, mantissa = byte & 7;
  return (byte & 128 ? -1 : 1) * ldexpf(exponent ? 8 + mantissa : mantissa, std::max(exponent, 1) - 10);
}

// Receives, and gives the reply to make. Expert e multiplies by e + 1.
std::function<void()> receive(Driver& d, const Step& step) {
  const Endpoint& e = d.rank->endpoint();
  const Shape& shape = e.shape;
  const int local = e.local_experts, first_expert = (e.rank - shape.attention) * local, top_k = shape.top_k;
  const int rows = step.lack == Lack::kRows
                       ? 1
                       : shape.attention * step.bound * (step.by_token ? 1 : top_k) + local * (step.align - 1);
  const auto plan_memory = std::make_shared<Buffer<char>>(d, Plan::bytes(shape, step.bound, step.by_token));
  const auto y = std::make_shared<Buffer<float>>(d, rows * shape.hidden);
  Buffer<char> x(d, rows * e.in.row_bytes);
  Buffer<uint32_t> scales(d, rows * e.in.scales), weights(d, rows * top_k);
  Buffer<int32_t> sizes(d, local), counts(d, local), ids(d, rows * top_k), tag(d, 1);
  const Plan plan = Plan::at(plan_memory->data, shape, step.bound, step.by_token);
  d.rank->receive(d.stream, {step.bound,
                             rows,
                             step.align,
                             step.by_token,
                             {nullptr, step.number, true},
                             plan,
                             x.data,
                             scales.data,
                             sizes.data,
                             counts.data,
                             ids.data,
                             weights.data,
                             tag.data});

  std::vector<float> gains;
  const auto group_sizes = sizes.read();
  if (step.by_token) {
    const auto slot_ids = ids.read();
    const auto slot_weights = weights.read();
    gains.resize(group_sizes[0]);
    for (size_t i = 0; i < gains.size() * top_k; ++i)
      gains[i / top_k] += bits_as<float>(slot_weights[i]) * (first_expert + slot_ids[i] + 1);
  } else {
    for (int g = 0; g < local; ++g) gains.insert(gains.end(), group_sizes[g], first_expert + g + 1);
  }
  const auto bytes = x.read();
  y->fill([&](size_t i) {
    if (i >= gains.size() * shape.hidden) return NAN;
    return gains[i / shape.hidden] * (shape.fp8 ? from_fp8(bytes[i]) : reinterpret_cast<const float*>(bytes.data())[i]);
  });
  require(step.fails || tag.read()[0] == step.number, "a tag");
  return [&d, step, plan, plan_memory, y] { d.rank->reply(d.stream, {step.bound, step.by_token, plan, y->bytes()}); };
}

class CourierThread {
 public:
  CourierThread(const Double::Docks& docks, int rank, Mischief mischief)
      : courier_(std::make_shared<Double>(docks, rank, mischief), docks[rank], /*spare_cores=*/false),
        thread_([this] { courier_.run(); }) {}
  ~CourierThread() {
    for (courier_.drain(); !courier_.drained();) usleep(100);
    courier_.stop();
  }

 private:
  net::Courier<Double> courier_;
  std::jthread thread_;
};

void run(const Setting& setting, int first_step, int steps, bool serial) {
  const Shape& shape = setting.shape;
  // Just below where a header's stamp wraps, and a mark's.
  const uint64_t first_sequence = (1ull << 32) - 3;
  cpu::HostBoard board;
  std::vector<Driver> drivers(shape.ranks());
  std::vector<std::string> handles;
  Double::Docks docks;
  for (int r = 0; r < shape.ranks(); ++r) {
    drivers[r].open(
        {shape, r, 0, setting.num_sms, /*timeout_seconds=*/60, first_sequence, board.path(), setting.pairings(serial)});
    handles.push_back(drivers[r].rank->handle());
    docks.push_back(drivers[r].rank->dock());
    if (docks[r] && r % 2) docks[r]->cargo.staged = true;  // so that a CPU, too, copies letters as it would for a GPU
  }
  std::deque<CourierThread> couriers;
  for (int r = 0; r < shape.ranks(); ++r) {
    std::vector<std::string> near = handles;
    for (size_t other = 0; other < setting.hosts.size(); ++other)
      if (setting.hosts[other] != setting.hosts[r]) near[other].clear();
    drivers[r].rank->connect(near);
    if (docks[r]) couriers.emplace_back(docks, r, setting.mischief);
  }

  // The part of some ranks in `depth` exchanges in flight, time after time.
  const auto drive = [&](int first_rank, int end_rank) {
    const int end_attention = std::min(end_rank, shape.attention), first_ffn = std::max(first_rank, shape.attention);
    const auto called = [&](int r) {
      if (serial) drivers[r].finish();
    };
    for (int first = first_step; first < first_step + steps; first += shape.depth) {
      std::deque<Attention> in_flight;
      for (int r = first_rank; r < end_attention; called(r++))
        for (int i = 0; i < shape.depth; ++i) in_flight.emplace_back(drivers[r], Step(setting, first + i)).dispatch();
      for (int i = 0; i < shape.depth; ++i) {
        // A gateway, which comes before its members, receives first and replies last.
        std::vector<std::function<void()>> replies;
        for (int r = first_ffn; r < end_rank; called(r++))
          replies.push_back(receive(drivers[r], Step(setting, first + i)));
        for (int r = end_rank - 1; r >= first_ffn; called(r--)) replies[r - first_ffn]();
      }
      for (; !in_flight.empty(); in_flight.pop_front()) in_flight.front().combine();
    }
  };
  if (serial) {
    drive(0, shape.ranks());
  } else {
    std::vector<std::jthread> threads;
    for (int r = 0; r < shape.ranks(); ++r) threads.emplace_back(drive, r, r + 1);
  }
  for (Driver& driver : drivers) driver.finish();
  const auto first = board.first_fault();
  const Fault fault = first ? *board.fault(first->first, first->second) : Fault{};
  require(fault.kind == setting.fault(), "the fault");
  if (fault.kind == FaultKind::kGarbled)
    require(shape.is_ffn(fault.peer) == (setting.mischief == Mischief::kReplyCount), "the blame");
  for (Driver& driver : drivers) driver.rank->disconnect();
}

constexpr Dtype kFloat = Dtype::kFloat32;
// A shape is attention, ffn, hidden, num_experts, top_k, capacity, depth, dtype, fp8.

// Small and large senders, in each layout. Buffers are exact, so a sanitizer sees a receiver that takes too much.
void run_with_too_little_room(const std::string& hosts, bool serial) {
  for (const Lack lack : {Lack::kTokens, Lack::kRows})
    for (int step = 0; step < 6; ++step)
      run({.shape = {2, 2, 264, 16, 4, 300, 1, kFloat, step % 4 == 1}, .hosts = hosts, .lack = lack}, step, 1, serial);
}

void run_on_one_host(int steps, bool serial) {
  run({{2, 2, 1024, 16, 4, 600, 1, kFloat, false}}, 0, steps, serial);
  run({{3, 1, 264, 5, 3, 300, 2, kFloat, true}}, 0, steps, serial);
  run({{1, 3, 8, 100, 22, 500, 3, kFloat, false}}, 0, steps, serial);
  run({{2, 2, 1160, 64, 8, 100, 2, kFloat, true}}, 0, steps, serial);
  // More peers than a warp has lanes. One GPU cannot run so many streams at once, so always one call at a time.
  run({{34, 3, 136, 12, 4, 270, 1, kFloat, false}}, 0, 3, true);
  run({{2, 64, 136, 200, 8, 270, 1, kFloat, false}}, 0, 3, true);
  run_with_too_little_room("", serial);
}

void run_across_hosts(int steps, bool serial, Mischief mischief) {
  // The first has parcels that a CPU sends in several parts.
  run({.shape = {2, 2, 520, 16, 4, 400, 2, kFloat, false}, .hosts = "0011", .mischief = mischief}, 0, steps, serial);
  run({{2, 2, 264, 16, 4, 300, 1, kFloat, true}, "0101", false}, 0, steps, serial);
  run({{1, 3, 8, 100, 22, 500, 3, kFloat, false}, "0101"}, 0, steps, serial);
  run({{3, 1, 1160, 5, 3, 100, 2, kFloat, true}, "0122", true, /*num_sms=*/2}, 0, steps, serial);
  // More wires, and more members, than a warp has lanes.
  run({{34, 2, 8, 12, 4, 270, 1, kFloat, false}, std::string(34, '0') + "11"}, 0, 2, true);
  run({{2, 64, 8, 200, 8, 270, 1, kFloat, false}, "01" + std::string(64, '1')}, 0, 2, true);
  run_with_too_little_room("0011", serial);
  for (const Mischief garble : {Mischief::kCount, Mischief::kStamp, Mischief::kTokens, Mischief::kWildId,
                                Mischief::kRepeatedId, Mischief::kLetterSize, Mischief::kReplyCount})
    for (int step = 0; step < 2; ++step)  // small, and large
      for (const bool hybrid : {false, true})
        run({.shape = {2, 2, 8, 16, 4, 300, 1, kFloat, false}, .hosts = "0011", .hybrid = hybrid, .mischief = garble},
            step, 1, serial);
}

}  // namespace

int main(int count, char** arguments) {
  const int steps = count > 1 ? atoi(arguments[1]) : 12;
  const std::set<std::string> words(arguments, arguments + count);
  const bool serial = words.contains("serial"), unfenced = words.contains("unfenced");
  if (words.contains("hosts") || unfenced) {
    run_across_hosts(steps, serial, unfenced ? Mischief::kIgnoreFences : Mischief::kNone);
  } else {
    run_on_one_host(steps, serial);
  }
  printf("%d steps of each shape: all right\n", steps);
}
