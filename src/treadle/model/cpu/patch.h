// The innermost step of an fp32 product: a patch of the result, summed in registers.

#pragma once

#include "matrix.h"

constexpr int TALL = 6, WIDE = ACCUMULATORS / 4, PANEL = WIDE * LANES;
constexpr int RUN = 64, TURN = 16;  // A patch fetches RUN floats in every TURN terms of its sums.

// Memory that later patches will need. Asking for it all at once would stall this one.
struct Wanted {
  const float **first, **end;
};

// A few rows of the left side. `right` is [depth][PANEL].
struct Operands {
  const float* left;
  int64_t left_stride;
  const Floats* right;
  int64_t depth;
};

// With a TermStride, the left side is [depth][TermStride], and has a patch's rows side by side.
template <int Tall, int TermStride>
__attribute__((noinline)) void patch(const Operands& in, const float* addend, int64_t addend_stride,
                                     float* out, int64_t out_stride, const Wanted& wanted) {
  constexpr int step = TermStride ? TermStride : 1;
  Floats sums[Tall][WIDE] = {};
  const float* rows[Tall];
  for (int i = 0; i < Tall; i++) rows[i] = in.left + i * (TermStride ? 1 : in.left_stride);
  auto advance = [&](int terms) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < Tall; i++) rows[i] += terms * step;
  };
  const Floats *right = in.right, *end = right + in.depth * WIDE;
  const float **next = wanted.first, **last = wanted.end;
  auto add_term = [&](int k) __attribute__((always_inline)) {
    Floats columns[WIDE];
#pragma GCC unroll 4
    for (int j = 0; j < WIDE; j++) columns[j] = right[k * WIDE + j];
#pragma GCC unroll 6
    for (int i = 0; i < Tall; i++) {
      Floats factor = all(rows[i][k * step]);
#pragma GCC unroll 4
      for (int j = 0; j < WIDE; j++) sums[i][j] = multiply_add(factor, columns[j], sums[i][j]);
    }
  };
#pragma GCC unroll 1
  for (; end - right >= TURN * WIDE; right += TURN * WIDE, advance(TURN)) {
    const float* run = next < last ? *next++ : rows[0];
#pragma GCC unroll 16
    for (int k = 0; k < TURN; k++) {
      if (k % 4 == 0) __builtin_prefetch(run + k * RUN / TURN, 0, 2);
      add_term(k);
    }
  }
#pragma GCC unroll 1
  for (; right < end; right += WIDE, advance(1)) add_term(0);
  if (addend)
#pragma GCC unroll 24
    for (int n = 0; n < Tall * WIDE; n++)
      sums[n / WIDE][n % WIDE] += load(addend + n / WIDE * addend_stride + n % WIDE * LANES, LANES);
#pragma GCC unroll 24
  for (int n = 0; n < Tall * WIDE; n++)
    store(out + n / WIDE * out_stride + n % WIDE * LANES, sums[n / WIDE][n % WIDE], LANES);
}
