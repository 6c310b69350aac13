// The innermost step of a product: a patch of the result, summed in registers.

#pragma once

#include "matrix.h"

constexpr int TALL = 6, WIDE = ACCUMULATORS / 4, PANEL = WIDE * LANES;
constexpr int TURN = 16;  // The words of the sums that one turn of the loop takes.
constexpr int RUN = 256, WORDS_PER_RUN = 8;  // The bytes that are fetched meanwhile.

// Memory that later patches will need. Asking for it all at once would stall this one.
struct Wanted {
  const char **first, **end;
};

// A few rows of the left side. `right` is [word][PANEL].
struct Operands {
  const Stored* left;
  int64_t left_stride;
  const Floats* right;
  int64_t terms;
};

struct Results {
  const float* addend;  // Or null.
  int64_t addend_stride;
  void* out;
  int64_t out_stride;
  bool is_out_float;  // Or else Stored.
};

// With a WordStride, the left side is [word][WordStride], and has a patch's rows side by side.
template <int Tall, int WordStride>
__attribute__((noinline)) void patch(const Operands& in, const Results& to, const Wanted& wanted) {
  constexpr int step = (WordStride ? WordStride : 1) * PER_WORD;
  Floats sums[Tall][WIDE] = {};
  const Stored* rows[Tall];
  for (int i = 0; i < Tall; i++) rows[i] = in.left + i * (WordStride ? PER_WORD : in.left_stride);
  auto advance = [&](int words) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < Tall; i++) rows[i] += words * step;
  };
  const Floats *right = in.right, *end = right + in.terms / PER_WORD * WIDE;
  const char **next = wanted.first, **last = wanted.end;
  auto add_word = [&](int k, int terms = PER_WORD) __attribute__((always_inline)) {
    Floats columns[WIDE];
#pragma GCC unroll 4
    for (int j = 0; j < WIDE; j++) columns[j] = right[k * WIDE + j];
#pragma GCC unroll 6
    for (int i = 0; i < Tall; i++) {
      int32_t word = 0;
      std::memcpy(&word, rows[i] + k * step, terms * sizeof(Stored));
      Floats factor = (Floats)(word + Integers{});
#pragma GCC unroll 4
      for (int j = 0; j < WIDE; j++) sums[i][j] = multiply_add(factor, columns[j], sums[i][j]);
    }
  };
#pragma GCC unroll 1
  for (; end - right >= TURN * WIDE; right += TURN * WIDE, advance(TURN)) {
    const char* run;
#pragma GCC unroll 16
    for (int k = 0; k < TURN; k++) {
      int offset = k % WORDS_PER_RUN * RUN / WORDS_PER_RUN;
      if (offset == 0) run = next < last ? *next++ : reinterpret_cast<const char*>(rows[0]);
      if (offset % CACHE_LINE == 0) __builtin_prefetch(run + offset, 0, 2);
      add_word(k);
    }
  }
#pragma GCC unroll 1
  for (; right < end; right += WIDE, advance(1)) add_word(0);
  if (in.terms % PER_WORD) add_word(0, 1);

  if (const float* addend = to.addend)
#pragma GCC unroll 24
    for (int n = 0; n < Tall * WIDE; n++)
      sums[n / WIDE][n % WIDE] +=
          load(addend + n / WIDE * to.addend_stride + n % WIDE * LANES, LANES);
  auto write = [&, stride = to.out_stride](auto* out) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int n = 0; n < Tall * WIDE; n++)
      store(out + n / WIDE * stride + n % WIDE * LANES, sums[n / WIDE][n % WIDE], LANES);
  };
  if (PER_WORD == 1 || to.is_out_float) write(static_cast<float*>(to.out));
  else write(static_cast<Stored*>(to.out));
}
