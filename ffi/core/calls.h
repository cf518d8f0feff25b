// The arguments of the four calls, and what the first call of each role leaves for the second.
#pragma once

#include "core/route.h"

namespace afd {

struct Tag {
  const int32_t* traced;  // null where the tag was known while tracing
  int32_t fixed;
  bool given;

  AFD_INLINE int32_t value() const { return traced ? *traced : fixed; }
};

// From dispatch to combine.
struct Ticket {
  uint64_t* words;

  static size_t bytes(int tokens) { return 8 * (1 + size_t(tokens)); }
  AFD_INLINE uint64_t& sequence() const { return words[0]; }
  AFD_INLINE RankSet& destinations(int token) const { return words[1 + token]; }
};

// From receive to reply. Rule 3: it holds all that reply needs, so reply never reads a box.
// The tokens are dealt out into lists, one for each row of blocks on a GPU and a single one on a CPU.
struct Plan {
  struct alignas(16) List {
    uint64_t sequence;
    int32_t visits_per_wave;
    int16_t waves;
    bool flagged;  // whether a sender is large, so that rows need flags
  };
  struct alignas(8) Visit {
    int32_t token;  // -1 for none
    int16_t sender;
    bool small;
  };
  struct alignas(8) Term {
    int32_t row;  // of the batch; -1 for none
    float weight;
  };

  static constexpr int kMaxWaves = 4;

  List* lists;
  Visit* visits;
  Term* terms;    // `width` for each visit; on a GPU, those with a row come first
  int32_t width;  // top_k, or 1 in the token layout

  static Plan at(void* memory, const Shape& shape, int tokens, bool by_token) {
    List* lists = static_cast<List*>(memory);
    Visit* visits = reinterpret_cast<Visit*>(lists + kMaxBlocks);
    return {lists, visits, reinterpret_cast<Term*>(visits + most_visits(shape, tokens)), by_token ? 1 : shape.top_k};
  }
  static size_t bytes(const Shape& shape, int tokens, bool by_token) {
    return kMaxBlocks * sizeof(List) +
           most_visits(shape, tokens) * (sizeof(Visit) + (by_token ? 1 : shape.top_k) * sizeof(Term));
  }
  // Each list is rounded up to whole waves.
  static size_t most_visits(const Shape& shape, int tokens) {
    return size_t(shape.attention) * tokens + kMaxBlocks * kMaxWaves;
  }
};

struct DispatchArgs {
  int32_t tokens;
  bool quantize;  // `x` is in `dtype` and travels as FP8
  const char* x;
  const uint32_t* scales;  // with FP8 `x`
  Ids ids;
  const uint32_t* weights;
  Tag tag;
  Ticket ticket;
};

struct ReceiveArgs {
  int32_t tokens;  // the most that a sender may bring
  int32_t rows;    // of the batch
  int32_t align;
  bool by_token;
  Tag tag;
  Plan plan;
  char* x;
  uint32_t* scales;
  int32_t* group_sizes;  // [groups], padding included
  int32_t* counts;       // [groups]
  int32_t* expert_ids;   // [rows, top_k], in the token layout
  uint32_t* weights;     // [rows, top_k], in the token layout
  int32_t* tag_out;

  AFD_INLINE int groups(int local_experts) const { return by_token ? 1 : local_experts; }
};

struct ReplyArgs {
  int32_t tokens;  // as in receive
  bool by_token;
  Plan plan;
  const char* y;
};

struct CombineArgs {
  int32_t tokens;
  Ticket ticket;
  char* y;
};

}  // namespace afd
