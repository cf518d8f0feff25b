// Drives a backend with no JAX: each rank is a thread, with a stream of its own on a GPU. This is the code path of
// one process with several GPUs, and it is small enough to run under sanitizers.
//
//   threads [steps]          the ranks run at once
//   threads [steps] serial   one call at a time, for tools that serialise kernels
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>

#include "core/numbers.h"
#include "cpu/host_board.h"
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

struct Step {
  int number;
  Lack lack;
  bool by_token;
  int align, bound;
  std::vector<std::vector<int32_t>> ids;  // for each sender

  Step(const Shape& shape, int number, Lack lack)
      : number(number), lack(lack), by_token(number % 3 == 2), align(number % 3 == 1 ? 4 : 1) {
    std::mt19937 random(number);
    const int most = number % 2 ? shape.capacity : std::min(shape.capacity, 9);
    bound = number % 5 ? most : shape.capacity;
    std::vector<int32_t> experts(shape.num_experts + 2, -1);
    std::iota(experts.begin(), experts.end() - 2, 0);
    for (int a = 0; a < shape.attention; ++a) {
      ids.emplace_back();
      for (int t = lack != Lack::kNothing || random() % 3 ? most : random() % (most + 1); t > 0; --t) {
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
      const bool lost = step_.lack != Lack::kNothing || std::count(route, route + shape_.top_k, kWildId);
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

// Expert e multiplies by e + 1.
void serve(Driver& d, const Step& step) {
  const Endpoint& e = d.rank->endpoint();
  const Shape& shape = e.shape;
  const int local = e.local_experts, first_expert = (e.rank - shape.attention) * local, top_k = shape.top_k;
  const int rows = step.lack == Lack::kRows
                       ? 1
                       : shape.attention * step.bound * (step.by_token ? 1 : top_k) + local * (step.align - 1);
  Buffer<char> plan_memory(d, Plan::bytes(shape, step.bound, step.by_token)), x(d, rows * e.in.row_bytes);
  Buffer<uint32_t> scales(d, rows * e.in.scales), weights(d, rows * top_k);
  Buffer<int32_t> sizes(d, local), counts(d, local), ids(d, rows * top_k), tag(d, 1);
  Buffer<float> y(d, rows * shape.hidden);
  const Plan plan = Plan::at(plan_memory.data, shape, step.bound, step.by_token);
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
  y.fill([&](size_t i) {
    if (i >= gains.size() * shape.hidden) return NAN;
    return gains[i / shape.hidden] * (shape.fp8 ? from_fp8(bytes[i]) : reinterpret_cast<const float*>(bytes.data())[i]);
  });
  require(step.lack != Lack::kNothing || tag.read()[0] == step.number, "a tag");
  d.rank->reply(d.stream, {step.bound, step.by_token, plan, y.bytes()});
}

void run(const Shape& shape, int first_step, int steps, bool serial, Lack lack = Lack::kNothing) {
  cpu::HostBoard board;
  std::vector<Driver> drivers(shape.ranks());
  std::vector<std::string> handles;
  for (int r = 0; r < shape.ranks(); ++r) {
    drivers[r].open({shape, r, 0, /*num_sms=*/8, /*timeout_seconds=*/60, (1ull << 32) - 3, board.path()});
    handles.push_back(drivers[r].rank->handle());
  }
  for (Driver& driver : drivers) driver.rank->connect(handles);

  // A rank's part in `depth` exchanges in flight, in three phases.
  std::vector<std::vector<std::unique_ptr<Attention>>> in_flight(shape.attention);
  const auto act = [&](int r, int first, int phase) {
    for (int i = 0; i < shape.depth; ++i) {
      if (shape.is_ffn(r)) {
        if (phase == 1) serve(drivers[r], Step(shape, first + i, lack));
      } else if (phase == 0) {
        in_flight[r].emplace_back(std::make_unique<Attention>(drivers[r], Step(shape, first + i, lack)))->dispatch();
      } else if (phase == 2) {
        in_flight[r].front()->combine();
        in_flight[r].erase(in_flight[r].begin());
      }
    }
  };
  const auto drive = [&](int first_rank, int end_rank) {
    for (int first = first_step; first < first_step + steps; first += shape.depth)
      for (int phase = 0; phase < 3; ++phase)
        for (int r = first_rank; r < end_rank; ++r) {
          act(r, first, phase);
          if (serial) drivers[r].finish();
        }
  };
  if (serial) {
    drive(0, shape.ranks());
  } else {
    std::vector<std::jthread> threads;
    for (int r = 0; r < shape.ranks(); ++r) threads.emplace_back(drive, r, r + 1);
  }
  for (Driver& driver : drivers) driver.finish();
  const auto fault = board.first_fault();
  const FaultKind kinds[] = {FaultKind::kNone, FaultKind::kTooManyTokens, FaultKind::kTooManyRows};
  require((fault ? board.fault(fault->first, fault->second)->kind : FaultKind::kNone) == kinds[int(lack)], "the fault");
  for (Driver& driver : drivers) driver.rank->disconnect();
}

}  // namespace

int main(int count, char** arguments) {
  const int steps = count > 1 ? atoi(arguments[1]) : 12;
  const Shape shapes[] = {
      // attention, ffn, hidden, num_experts, top_k, capacity, depth, dtype, fp8
      {2, 2, 1024, 16, 4, 600, 1, Dtype::kFloat32, false},
      {3, 1, 264, 5, 3, 300, 2, Dtype::kFloat32, true},
      {1, 3, 8, 100, 22, 500, 3, Dtype::kFloat32, false},
      {2, 2, 1160, 64, 8, 100, 2, Dtype::kFloat32, true},
  };
  for (const Shape& shape : shapes) run(shape, 0, steps, count > 2);
  // More peers than a warp has lanes. One GPU cannot run so many streams at once, so always one call at a time.
  run({34, 3, 136, 12, 4, 270, 1, Dtype::kFloat32, false}, 0, 3, true);
  run({2, 64, 136, 200, 8, 270, 1, Dtype::kFloat32, false}, 0, 3, true);
  // Small and large senders, in each layout. Buffers are exact, so a sanitizer sees a receiver that takes too much.
  for (const Lack lack : {Lack::kTokens, Lack::kRows})
    for (int step = 0; step < 6; ++step)
      run({2, 2, 264, 16, 4, 300, 1, Dtype::kFloat32, step % 4 == 1}, step, 1, count > 2, lack);
  printf("%zu shapes, %d steps each: all right\n", std::size(shapes), steps);
}
