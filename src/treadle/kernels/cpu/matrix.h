// A tensor's matrix, and vectors to and from its rows.

#pragma once

#include "tiles.h"

template <class Item>
struct Matrix {
  Item* data;
  int64_t rows, columns;

  Item* operator[](int64_t row) const { return data + row * columns; }
};

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

template <class Item>
__attribute__((noinline)) Floats load_few(const Item* from, int64_t count, float beyond) {
  Floats x = all(beyond);
  for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
  return x;
}

template <class Item>
__attribute__((noinline)) void store_few(Item* to, Floats x, int64_t count) {
  for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

// Only the first `count` items are touched.
template <class Item>
__attribute__((always_inline)) inline Floats load(
    const Item* from, int64_t count, float beyond = 0) {
  if (count < LANES) return load_few(from, count, beyond);
  std::conditional_t<sizeof(Item) == 4, Floats, Halves> x;
  std::memcpy(&x, from, sizeof x);
  if constexpr (sizeof(Item) == 4) return x;
#ifdef __AVX512F__  // GCC would widen each half apart.
  else return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#else
  else return (Floats)(__builtin_convertvector(x, Bits) << 16);
#endif
}

template <class Item>
__attribute__((always_inline)) inline void store(Item* to, Floats x, int64_t count) {
  if (count < LANES) return store_few(to, x, count);
  if constexpr (sizeof(Item) == 4) {
    std::memcpy(to, &x, sizeof x);
  } else {
#ifdef __AVX512BF16__
    auto halves = _mm512_cvtneps_pbh(x);
#else
    Bits nearest = ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16;
    Halves halves = __builtin_convertvector(x == x ? nearest : 0x7fc0, Halves);
#endif
    std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
  }
}
