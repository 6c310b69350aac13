// Small matrices that stay in a core's cache, in GCC's portable vectors.
// STORED is the tensors' element type: float or Bf16.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, ACCUMULATORS = 16;
#elif defined(__AVX__)
constexpr int LANES = 8, ACCUMULATORS = 8;
#else
constexpr int LANES = 4, ACCUMULATORS = 8;
#endif
constexpr int CACHE_LINE = 64;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

struct Bf16 {
  uint16_t bits;
  Bf16(float x) {
    uint32_t wide;
    std::memcpy(&wide, &x, 4);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // To the nearest even.
  }
  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float x;
    std::memcpy(&x, &wide, 4);
    return x;
  }
};
using Stored = STORED;

// Products take words of 32 bits. A word is one float, or two bf16 where the CPU multiplies pairs.
#ifdef __AVX512BF16__
constexpr int PER_WORD = std::is_same_v<Stored, Bf16> ? 2 : 1;
#else
constexpr int PER_WORD = 1;
#endif

inline Floats all(float x) { return x - Floats{}; }

// `second` if either is a NaN.
inline Floats higher(Floats first, Floats second) {
#ifdef __AVX512F__  // GCC would compare and then blend, which takes three times as long.
  return _mm512_max_ps(first, second);
#else
  return first > second ? first : second;
#endif
}

// `left` and `right` are words.
inline Floats multiply_add(Floats left, Floats right, Floats sum) {
#ifdef __FMA__  // Left to itself, GCC moves the sums from register to register, and spills some.
  if constexpr (PER_WORD == 2)
    asm volatile("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(left), "v"(right));
  else
    asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
#else
  return sum + left * right;
#endif
}

inline Integers lane_numbers() {
  Integers numbers;
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

// The words that hold the numbers of `first` and then those of `second`.
inline Floats one_after_other(Floats first, Floats second) {
#ifdef __AVX512BF16__
  if constexpr (PER_WORD == 2) return (Floats)_mm512_cvtne2ps_pbh(second, first);
#endif
  return first;
}

// The words that each hold a number of `first` and its neighbour in `second`.
inline Floats side_by_side(Floats first, Floats second) {
#ifdef __AVX512BF16__
  Integers halves = lane_numbers() | (lane_numbers() + LANES) << 16;
  Floats both = one_after_other(first, second);
  if constexpr (PER_WORD == 2)
    return (Floats)_mm512_permutexvar_epi16((__m512i)halves, (__m512i)both);
#endif
  return first;
}

// 2 to the power x, for x below 127. It is 0 below -100, which keeps slow denormals away.
inline Floats power_of_two(Floats x) {
  Floats shifted = x + 12583039.f;  // 1.5 * 2^23 + 127: the low bits become the result's exponent.
  Floats f = x - (shifted - 12583039.f);
  Floats series;
  if constexpr (PER_WORD == 2) {  // Within 3e-6, which is a thousandth of bf16's rounding.
    series = 1.f + f * (0.69312419f + f * (0.24024099f + f * (5.5906426e-2f + f * 9.5828532e-3f)));
  } else {
    series = 9.6181291e-3f + f * (1.3333558e-3f + f * 1.5403530e-4f);
    series = 1.f + f * (0.69314718f + f * (0.24022651f + f * (5.5504109e-2f + f * series)));
  }
  return x < -100.f ? Floats{} : series * (Floats)((Integers)shifted << 23);
}

// By perfect shuffles.
__attribute__((always_inline)) inline void transpose_square(Floats (&square)[LANES]) {
  Integers zipped = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Floats next[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
      next[i] =
          __builtin_shuffle(square[i / 2], square[i / 2 + LANES / 2], zipped + i % 2 * LANES / 2);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) square[i] = next[i];
  }
}

template <int Rows, int Columns>
struct Tile {
  static constexpr int VECTORS = Columns / LANES;
  Floats at[Rows][VECTORS];

  float* row(int r) { return reinterpret_cast<float*>(at[r]); }
  const float* row(int r) const { return reinterpret_cast<const float*>(at[r]); }

  // From a tensor's rows, with zeros beyond the given size.
  void load(const Stored* __restrict from, int64_t stride, int rows, int columns) {
    if (rows < Rows || columns < Columns) *this = {};
    for (int r = 0; r < rows; r++, from += stride)
      for (int c = 0; c < columns; c++) row(r)[c] = from[c];
  }

  void store(Stored* __restrict to, int64_t stride, int rows, int columns, float factor) const {
    for (int r = 0; r < rows; r++, to += stride)
      for (int c = 0; c < columns; c++) to[c] = row(r)[c] * factor;
  }

  // As the left side of a product, which sums along rows.
  void pack_along_rows(Tile<Rows, Columns / PER_WORD>& words) const {
    for (int r = 0; r < Rows; r++)
      for (int v = 0; v < VECTORS; v += PER_WORD)
        words.at[r][v / PER_WORD] = one_after_other(at[r][v], at[r][v + PER_WORD - 1]);
  }

  // As the right side of a product.
  void pack_along_columns(Tile<Rows / PER_WORD, Columns>& words) const {
    for (int r = 0; r < Rows; r += PER_WORD)
      for (int v = 0; v < VECTORS; v++)
        words.at[r / PER_WORD][v] = side_by_side(at[r][v], at[r + PER_WORD - 1][v]);
  }

  // The same two, without a copy where a word is one float.
  const auto& as_left(Tile<Rows, Columns / PER_WORD>& words) const {
    if constexpr (PER_WORD == 1) return *this;
    else return pack_along_rows(words), words;
  }

  const auto& as_right(Tile<Rows / PER_WORD, Columns>& words) const {
    if constexpr (PER_WORD == 1) return *this;
    else return pack_along_columns(words), words;
  }

  // As the right side of a product that sums along this tile's rows.
  void pack_transposed(Tile<Columns / PER_WORD, Rows>& words) const {
    Tile<Rows, Columns / PER_WORD> by_row;
    as_left(by_row).transpose(words);
  }

  // As the left side of a product that sums along this tile's columns.
  void pack_transposed_as_left(Tile<Columns, Rows / PER_WORD>& words) const {
    Tile<Rows / PER_WORD, Columns> by_column;
    as_right(by_column).transpose(words);
  }

  void transpose(Tile<Columns, Rows>& out) const {
    for (int r = 0; r < Rows; r += LANES)
      for (int v = 0; v < VECTORS; v++) {
        Floats square[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = at[r + i][v];
        transpose_square(square);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) out.at[v * LANES + i][r / LANES] = square[i];
      }
  }
};
