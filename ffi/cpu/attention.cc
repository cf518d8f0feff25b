// The attention side's calls on a CPU.
#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/rank.h"
#include "cpu/rows.h"
#include "cpu/wait.h"

namespace afd::cpu {
namespace {

// Checks one token's route and writes it to every FFN rank.
RankSet send_route(const Endpoint& e, const DispatchArgs& args, Cursor cursor, const Box* boxes, int token) {
  const int top_k = e.shape.top_k;
  const int64_t first = int64_t{token} * top_k;
  for (int f = 0; f < e.peers; ++f) {
    std::fill_n(boxes[f].experts + first, top_k, route_word(-1, 0));
    std::copy_n(args.weights + first, top_k, boxes[f].weights + first);
  }
  int64_t ids[kMaxTopK];
  for (int k = 0; k < top_k; ++k) {
    ids[k] = args.ids[first + k];
    if (!valid_slot(args.ids, ids[k], std::count(ids, ids + k, ids[k]), e.shape.num_experts)) {
      report_route(e, cursor.sequence, token, ids[k], args.ids.is_signed);
      return kInvalidRoute;
    }
  }
  RankSet destinations = 0;
  for (int k = 0; k < top_k; ++k) {
    if (ids[k] < 0) continue;
    const int id = ids[k], f = id / e.local_experts;
    // Of a slot's place, a CPU needs only whether it is the first.
    boxes[f].experts[first + k] = route_word(id - f * e.local_experts, destinations >> f & 1);
    destinations |= RankSet{1} << f;
  }
  return destinations;
}

void write_row(const Endpoint& e, const DispatchArgs& args, int64_t token, char* row) {
  char* scales = row + e.out.scales_at();
  if (args.quantize)
    return quantize(e.shape, row, reinterpret_cast<float*>(scales), args.x + token * e.shape.row_bytes());
  memcpy(row, args.x + token * e.out.row_bytes, e.out.row_bytes);
  if (e.out.scales) memcpy(scales, args.scales + token * e.out.scales, 4 * e.out.scales);
}

void send_row(const Endpoint& e, const DispatchArgs& args, Cursor cursor, const Box* boxes, int token) {
  const RankSet destinations = args.ticket.destinations(token);
  if (destinations == kInvalidRoute) return;
  const char* written = nullptr;
  for (RankSet rest = destinations; rest; rest &= rest - 1) {
    const int f = std::countr_zero(rest);
    char* row = e.mailboxes[f] + e.out.row_at(cursor, token);
    if (written) {
      memcpy(row, written, e.out.scales_at() + 4 * e.out.scales);
    } else {
      write_row(e, args, token, row);
      written = row;
    }
    store_release(&boxes[f].flags[token], cursor.flag());  // release: publishes the row
  }
}

// Whether the token's sum could be written.
bool sum_replies(const Endpoint& e, Cursor cursor, int token, RankSet destinations, char* out) {
  const char* rows[kMaxTopK];
  float ones[kMaxTopK];
  int count = 0;
  for (RankSet rest = destinations; rest; rest &= rest - 1, ++count) {
    rows[count] = wait_for_row(e, std::countr_zero(rest), cursor, token);
    ones[count] = 1;
    if (!rows[count]) return false;
  }
  weighted_sum(e.shape, out, rows, ones, count);
  return true;
}

}  // namespace

void Rank::dispatch(Stream, const DispatchArgs& args) {
  const Endpoint& e = endpoint_;
  const Cursor cursor = control_->started[0];
  if (!may_start(cursor.sequence, control_->finished[0].sequence, e.shape.depth)) fail_stale(e, cursor.sequence);
  if (!control_->gate) return;

  Box boxes[kMaxRanks];
  for (int f = 0; f < e.peers; ++f) boxes[f] = e.outbox(f, cursor);
  args.ticket.sequence() = cursor.sequence;
  for (int t = 0; t < args.tokens; ++t) args.ticket.destinations(t) = send_route(e, args, cursor, boxes, t);
  for (int f = 0; f < e.peers; ++f) send_header(boxes[f], Header::of(cursor.sequence, args.tokens, args.tag.value()));
  const int rows_per_wake = ceil_div(kWakeBytes, e.out.stride);
  for (int t = 0; t < args.tokens; ++t) {
    send_row(e, args, cursor, boxes, t);
    if ((t + 1) % rows_per_wake == 0) wake_peers();
  }
  wake_peers();
  advance(control_->started[0], e.shape.depth);
}

void Rank::combine(Stream, const CombineArgs& args) {
  const Endpoint& e = endpoint_;
  const Cursor cursor = control_->finished[0];
  if (control_->gate && args.ticket.sequence() != cursor.sequence) fail_stale(e, cursor.sequence);
  Header headers[kMaxRanks];
  bool healthy = control_->gate && wait_for_headers(e, cursor, headers);

  for (int t = 0; t < args.tokens; ++t) {
    char* out = args.y + int64_t{t} * e.in.row_bytes;
    const bool sent = healthy && args.ticket.destinations(t) != kInvalidRoute;
    if (sent) healthy = sum_replies(e, cursor, t, args.ticket.destinations(t), out);
    if (!sent || !healthy) memset(out, 0xff, e.in.row_bytes);
  }
  if (healthy) advance(control_->finished[0], e.shape.depth);
}

}  // namespace afd::cpu
