// The steps that serve wires, on a CPU.
#include "cpu/boxes.h"
#include "cpu/rank.h"

namespace afd::cpu {
namespace {

// A sender rings after this many bytes, so that early records travel while it writes later ones.
constexpr int kRingBytes = 256 << 10;

// A gateway's way through one parcel. It passes on just the routes, since the members can read the rows where they are.
class Spreader {
 public:
  Spreader() = default;
  Spreader(const Endpoint& e, const Relay& relay, const Wire& wire, Cursor cursor)
      : e_(&e), in_(&relay.in), wire_(&wire), cursor_(cursor) {}

  bool has_news() const { return wire_->arrived(cursor_).settles(cursor_.sequence, records_); }
  bool finished() const { return finished_; }

  // Passes on the records that have come. Whether they were sound.
  bool pass_on(const ReceiveArgs& args) {
    const Mark mark = wire_->arrived(cursor_);
    const Header header = *in_->header(wire_->in, cursor_);
    if (!check_parcel(*e_, args, *wire_, header, mark.records(), cursor_.sequence)) return false;
    for (; records_ < mark.records(); ++records_)
      if (!pass_on_record()) return false;
    if (!(finished_ = mark.is_last())) return true;
    wire_->ledger(e_->shape, cursor_).records() = records_;
    for (const int f : ranks_in(wire_->members))
      send_header(e_->in.box(mailbox(f), cursor_), Header::of(cursor_.sequence, records_, header.tag()));
    return true;
  }

 private:
  char* mailbox(int f) const { return e_->control->switchboard.ffn_windows[f] + e_->in.mailbox_at(wire_->peer); }

  bool pass_on_record() {
    char* record = in_->record(wire_->in, cursor_, records_);
    const Ids ids{in_->ids(record), 4, true};
    int64_t id;
    const RankSet destinations = destinations_of(ids, 0, e_->shape, id);
    if (!check_wire(*e_, *wire_, cursor_.sequence, destinations != kInvalidRoute)) return false;
    wire_->ledger(e_->shape, cursor_).destinations(records_) = destinations & wire_->members;
    for (const int f : ranks_in(wire_->members))
      write_route(*e_, e_->in.box(mailbox(f), cursor_), f, records_, destinations >> f & 1, ids, in_->weights(record),
                  0);
    return true;
  }

  const Endpoint* e_;
  const Parcels* in_;
  const Wire* wire_;
  Cursor cursor_;
  uint32_t records_ = 0;
  bool finished_ = false;
};

}  // namespace

void Rank::ring(const Wire& wire, Cursor cursor, uint32_t records, bool last) {
  if (!last && records % ceil_div(kRingBytes, relay_.out.record_bytes)) return;
  // Release: publishes the records.
  store_release(wire.bells + cursor.row_slot, Mark::of(cursor.sequence, records, last).word);
  wire.near ? wake(windows_.head(wire.peer)) : dock_->alarm.ring();
}

void Rank::send(const DispatchArgs& args, Cursor cursor) {
  const Endpoint& e = endpoint_;
  const Parcels& out = relay_.out;
  const int64_t top_k = e.shape.top_k;
  for (const Wire& wire : wires()) {
    *out.header(wire.out, cursor) = Header::of(cursor.sequence, args.tokens, args.tag.value());
    wire.ledger(e.shape, cursor).records() = 0;
  }
  for (int t = 0; t < args.tokens; ++t) {
    const RankSet destinations = admit_token(e, args, cursor, t);
    RowWriter row(e, args, t);
    for (const Wire& wire : wires()) {
      if (!wire.carries(destinations)) continue;
      const Ledger ledger = wire.ledger(e.shape, cursor);
      char* record = out.record(wire.out, cursor, ledger.record_of(t) = ledger.records()++);
      row.write(record);
      for (int k = 0; k < top_k; ++k) out.ids(record)[k] = args.ids[t * top_k + k];
      std::copy_n(args.weights + t * top_k, top_k, out.weights(record));
      if (t + 1 < args.tokens) ring(wire, cursor, ledger.records(), false);
    }
  }
  for (const Wire& wire : wires()) ring(wire, cursor, wire.ledger(e.shape, cursor).records(), true);
}

bool Rank::spread(const ReceiveArgs& args, Cursor cursor) {
  const Endpoint& e = endpoint_;
  Spreader spreaders[kMaxRanks];
  RankSet unfinished = 0;
  for (int w = 0; w < relay_.wires; ++w) spreaders[w] = {e, relay_, wires()[w], cursor}, unfinished |= RankSet{1} << w;
  // In whatever order the records come, so that all wires are drained while they fill.
  while (unfinished) {
    int ready;
    const auto any_has_news = [&] {
      for (const int w : ranks_in(unfinished))
        if (spreaders[ready = w].has_news()) return true;
      return false;
    };
    const int first = wires()[*ranks_in(unfinished)].peer;
    if (!timed_wait_for(e, first, RankSet{1} << first, cursor.sequence, any_has_news)) return false;
    if (!spreaders[ready].pass_on(args)) return false;
    if (!spreaders[ready].finished()) continue;
    unfinished ^= RankSet{1} << ready;
    for (const int f : ranks_in(wires()[ready].members)) wake(windows_.head(e.shape.attention + f));
  }
  return true;
}

// The gateway's own replies are summed here, as they are needed, so that they never leave the cache.
void Rank::gather(const ReplyArgs& args, Cursor cursor) {
  const Endpoint& e = endpoint_;
  const int self = e.rank - e.shape.attention;
  int visit = 0;  // the plan and the wires are both in the senders' order
  for (const Wire& wire : wires()) {
    for (const int f : ranks_in(wire.members)) {  // rule 2
      Header header;
      const auto arrived = [&] { return read_header(e.out.box(wire.replies_of(f, e.out), cursor), cursor, header); };
      if (!wait_for(e, e.shape.attention + f, cursor.sequence, arrived)) return;
    }
    const Ledger ledger = wire.ledger(e.shape, cursor);
    for (uint32_t r = 0; r < ledger.records(); ++r) {
      if (r) ring(wire, cursor, r, false);
      const RankSet sources = ledger.destinations(r);
      const bool alone = sources == RankSet{1} << self;
      char* record = relay_.out.record(wire.out, cursor, r);
      char* own = alone ? record : e.mailboxes[wire.peer] + e.out.row_at(cursor, 0);
      if (sources >> self & 1) {
        while (args.plan.visits[visit].sender != wire.peer) ++visit;
        sum_terms(e, args, visit++, own);
      }
      const auto row_of = [&](int f) {
        return f == self ? own : wait_for_row(e, e.out, wire.replies_of(f, e.out), e.shape.attention + f, cursor, r);
      };
      if (!alone && !sum_rows(e.shape, sources, record, row_of)) return;
    }
    ring(wire, cursor, ledger.records(), true);
  }
}

bool Rank::collect(const CombineArgs& args, Cursor cursor) {
  const Endpoint& e = endpoint_;
  // Until the record has come, or with none, the whole parcel.
  const auto wait_for_record = [&](const Wire& wire, uint32_t record = UINT32_MAX) {
    Mark mark;
    const auto arrived = [&] { return (mark = wire.arrived(cursor)).settles(cursor.sequence, record); };
    return timed_wait_for(e, wire.peer, wire.members, cursor.sequence, arrived) &&
           check_wire(e, wire, cursor.sequence, mark.suits(wire.ledger(e.shape, cursor).records()));
  };
  bool healthy = fill_output(e, args, control_->gate, [&](int token, RankSet destinations, char* out) {
    RankSet taken = 0;
    for (int w = 0; w < relay_.wires; ++w) taken |= RankSet{wires()[w].carries(destinations)} << w;
    return sum_rows(e.shape, taken, out, [&](int w) {
      const Wire& wire = wires()[w];
      const uint32_t record = wire.ledger(e.shape, cursor).record_of(token);
      return wait_for_record(wire, record) ? relay_.in.record(wire.in, cursor, record) : nullptr;
    });
  });
  for (const Wire& wire : wires()) healthy = healthy && wait_for_record(wire);  // rule 2
  return healthy;
}

}  // namespace afd::cpu
