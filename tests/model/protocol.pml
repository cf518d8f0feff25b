/* The exchange between A attention and F FFN ranks (one or two of each), with at most one token a sender.
 *
 * Rows and flags are in rings of DEPTH, and headers and routes in rings of DEPTH + 1. Small rows and routes mark their
 * own arrival, so the receiver wipes them: a row once it has read it, and a route in its call for the next exchange.
 * The stores of one call land in any order, except that a flag follows its row, and all before the next call.
 * A call's reads run on until one has to wait, which hides nothing: a store that came between would fail its own check.
 *
 * Only the first BUSY ranks of each role send or get rows; any other still takes part in every exchange.
 * WITHOUT removes rule 1, 2 or 3, or (4) the ring's spare slot. */

#define EXCHANGES (DEPTH + 3)  /* every ring comes round, and is used twice more */
#if WITHOUT == 4
#define RING DEPTH
#else
#define RING (DEPTH + 1)
#endif
#define SLOT(n) ((n) % RING)

/* A word has its exchange and two bits of content. UNREAD is only for the assertions. */
#define EMPTY 0
#define UNREAD 128
#define WORD(n, content) ((n) + 1 + 16 * (content))
#define IS_OF(word, n) ((word & 15) == (n) + 1)
#define CONTENT(word) (word >> 4 & 3)

/* The content of a header. That of a route is whether the token goes to this rank. */
#define IDLE 0
#define SMALL 1
#define LARGE 2

typedef Mailbox { byte header[RING]; byte route[RING]; byte small[DEPTH]; byte large[DEPTH]; byte flag[DEPTH] }
Mailbox boxes[2 * A * F];
#define TO_FFN(a, f) boxes[(a) * F + (f)]
#define TO_ATTENTION(a, f) boxes[A * F + (a) * F + (f)]

/* What a call has yet to store at one peer. */
#define HEADER 1
#define ROUTE 2
#define ROW 4
#define FLAG 8

inline put(word, value) { assert(!(word & UNREAD)); word = value | UNREAD }  /* nothing is overwritten unread */
inline take(word, n) { assert(IS_OF(word, n)); word = word & ~UNREAD }       /* no read is stale */
inline wipe(word) { assert(!(word & UNREAD)); word = EMPTY }

inline store_one(box, left, n, size, told, here) {
  if
  :: d_step { left & HEADER -> put(box.header[SLOT(n)], WORD(n, told)); left = left & ~HEADER }
  :: d_step { left & ROUTE -> put(box.route[SLOT(n)], WORD(n, here)); left = left & ~ROUTE }
  :: d_step { (left & ROW) && size == SMALL -> put(box.small[n % DEPTH], WORD(n, 0)); left = left & ~ROW }
  :: d_step { (left & ROW) && size == LARGE -> put(box.large[n % DEPTH], WORD(n, 0)); left = left & ~ROW }
  :: d_step { (left & (ROW | FLAG)) == FLAG -> box.flag[n % DEPTH] = WORD(n, 0); left = left & ~FLAG }
  fi
}

inline take_header(box, n) { d_step { IS_OF(box.header[SLOT(n)], n) -> take(box.header[SLOT(n)], n) } }

/* The code leaves a used flag or large row as it is. One stale value is as good as another, and saves states. */
inline take_row(box, n, size) {
  if
  :: d_step { size == SMALL && box.small[n % DEPTH] != EMPTY -> take(box.small[n % DEPTH], n) }
    d_step { wipe(box.small[n % DEPTH]) }
  :: d_step { size == LARGE && IS_OF(box.flag[n % DEPTH], n) -> box.flag[n % DEPTH] = EMPTY }
    d_step { take(box.large[n % DEPTH], n); box.large[n % DEPTH] = EMPTY }
  fi
}

/* The old header says whether there is a route. */
inline wipe_previous_route(box, n) {
  d_step {
    if
    :: n > 0 && IS_OF(box.header[SLOT(n - 1)], n - 1) && CONTENT(box.header[SLOT(n - 1)]) != IDLE ->
      wipe(box.route[SLOT(n - 1)]);
      box.header[SLOT(n - 1)] = WORD(n - 1, 0)  /* which only saves states */
    :: else
    fi
  }
}

/* Tickets and plans: for each exchange in flight and each peer, the sender's size and whether a row crosses. */
#define KEPT(n, peer) (((n) % (DEPTH + 1)) * 2 + (peer))
#define SIZE(n, peer) sizes[KEPT(n, peer)]
#define HERE(n, peer) crosses[KEPT(n, peer)]
#define ROW_PARTS(n, peer) (HERE(n, peer) * (ROW + FLAG * (SIZE(n, peer) == LARGE)))
#define LOCALS byte started, finished, p, todo[2], sizes[2 * DEPTH + 2]; bit crosses[2 * DEPTH + 2]

active [A] proctype attention() {
  LOCALS;
  byte a = _pid;
  do
  :: atomic {  /* dispatch. Rule 1 */
      started < EXCHANGES && started - finished < DEPTH + (WITHOUT == 1) ->
      if
      :: SIZE(started, 0) = IDLE
      :: a < BUSY -> SIZE(started, 0) = SMALL
      :: a < BUSY -> SIZE(started, 0) = LARGE
      fi;
      for (p : 0 .. F - 1) {
        SIZE(started, p) = SIZE(started, 0);
        if :: SIZE(started, p) != IDLE && p < BUSY -> HERE(started, p) = 1 :: skip fi;
        todo[p] = HEADER + ROUTE * (SIZE(started, p) != IDLE) + ROW_PARTS(started, p)
      }
      p = 0
    }
    do
    :: store_one(TO_FFN(a, 0), todo[0], started, SIZE(started, 0), SIZE(started, 0), HERE(started, 0))
    :: store_one(TO_FFN(a, F - 1), todo[1], started, SIZE(started, 1), SIZE(started, 1), HERE(started, 1))
    :: atomic { !todo[0] && !todo[1] -> started++; break }
    od
  :: atomic {  /* combine */
      finished < started ->
      for (p : 0 .. F - 1) {
        if
        :: WITHOUT != 2 || HERE(finished, p) -> take_header(TO_ATTENTION(a, p), finished)  /* Rule 2 */
        :: else
        fi;
        if :: HERE(finished, p) -> take_row(TO_ATTENTION(a, p), finished, SIZE(finished, p)) :: else fi;
        SIZE(finished, p) = 0; HERE(finished, p) = 0
      }
      p = 0; finished++
    }
  :: finished == EXCHANGES -> break
  od
}

/* An FFN rank may answer before its next receive or after it, but no program waits for a dispatch that waits for it. */
#define DISPATCHED(n) (IS_OF(TO_FFN(0, f).header[SLOT(n)], n) && IS_OF(TO_FFN(A - 1, f).header[SLOT(n)], n))

active [F] proctype ffn() {
  LOCALS;
  byte f = _pid - A;
  do
  :: atomic {  /* receive */
      started < EXCHANGES && (started == finished || (started - finished < DEPTH && DISPATCHED(started))) ->
      for (p : 0 .. A - 1) {
        take_header(TO_FFN(p, f), started);
        SIZE(started, p) = CONTENT(TO_FFN(p, f).header[SLOT(started)]);
        if
        :: SIZE(started, p) != IDLE && TO_FFN(p, f).route[SLOT(started)] != EMPTY ->
          take(TO_FFN(p, f).route[SLOT(started)], started);
          HERE(started, p) = CONTENT(TO_FFN(p, f).route[SLOT(started)])
        :: SIZE(started, p) == IDLE
        fi;
        if :: HERE(started, p) -> take_row(TO_FFN(p, f), started, SIZE(started, p)) :: else fi
      }
    }
    atomic {  /* as late in the call as it can be */
      for (p : 0 .. A - 1) { wipe_previous_route(TO_FFN(p, f), started) }
      p = 0; started++
    }
  :: atomic {  /* reply */
      finished < started ->
      for (p : 0 .. A - 1) { todo[p] = HEADER + ROW_PARTS(finished, p) }
      p = 0
    }
    do
    :: store_one(TO_ATTENTION(0, f), todo[0], finished, SIZE(finished, 0), IDLE, 0)
    :: store_one(TO_ATTENTION(A - 1, f), todo[1], finished, SIZE(finished, 1), IDLE, 0)
    :: !todo[0] && !todo[1] -> break
    od;
    atomic {
      for (p : 0 .. A - 1) {
        if
        :: WITHOUT == 3 && SIZE(finished, p) != IDLE -> take(TO_FFN(p, f).route[SLOT(finished)], finished)  /* Rule 3 */
        :: else
        fi;
        SIZE(finished, p) = 0; HERE(finished, p) = 0
      }
      p = 0; finished++
    }
  :: finished == EXCHANGES -> break
  od
}
