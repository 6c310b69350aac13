// What lies between a decoder's products, each in one pass over memory.

#include <cmath>

#include "matrix.h"
#include "shares.h"

// Calls work(column, count) for each vector of a row. Only the last may have fewer than LANES.
template <class Work>
__attribute__((always_inline)) inline void along(int64_t columns, Work work) {
  int64_t column = 0;
  for (; column + LANES <= columns; column += LANES) work(column, LANES);
  if (column < columns) work(column, columns - column);
}
#define VECTOR [&](int64_t c, int64_t n) __attribute__((always_inline))

static float sum_of(Floats x) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += x[lane];
  return sum;
}

static float inverse_rms(const float* x, int64_t width, float eps) {
  Floats squares = {};
  along(width, VECTOR { squares += load(x + c, n) * load(x + c, n); });
  return 1 / std::sqrt(sum_of(squares) / width + eps);
}

extern "C" void norm(int threads, const Matrix<float>& input, const Matrix<float>& gains, float eps,
                     const Matrix<Stored>& output) {
  for_each(threads, input.rows, [&](int64_t row) {
    float *x = input[row], *gain = gains[0], scale = inverse_rms(x, input.columns, eps);
    Stored* y = output[row];
    along(input.columns, VECTOR { store(y + c, load(x + c, n) * scale * load(gain + c, n), n); });
  });
}

// `output` comes holding its gradient. Each row of `of_gains` sums a share of the rows.
extern "C" void norm_backward(int threads, const Matrix<float>& input, const Matrix<float>& gains,
                              float eps, const Matrix<Stored>& output,
                              const Matrix<float>& of_residual, const Matrix<float>& of_input,
                              const Matrix<float>& of_gains) {
  int64_t rows = input.rows, width = input.columns, shares = of_gains.rows;
  for_each(threads, shares, [&](int64_t share) {
    float *gain = gains[0], *of_gain = of_gains[share];
    std::fill_n(of_gain, width, 0);
    for (int64_t row = rows * share / shares; row < rows * (share + 1) / shares; row++) {
      float *x = input[row], *rest = of_residual[row], *of_x = of_input[row];
      Stored* y = output[row];
      Floats overlap = {};
      along(width, VECTOR { overlap += load(y + c, n) * load(x + c, n) * load(gain + c, n); });
      float scale = inverse_rms(x, width, eps), along_unit = sum_of(overlap) * scale / width;
      along(width, VECTOR {
        Floats unit = load(x + c, n) * scale, of_y = load(y + c, n), weight = load(gain + c, n);
        store(y + c, unit * weight, n);
        store(of_gain + c, load(of_gain + c, n) + of_y * unit, n);
        store(of_x + c, (of_y * weight - unit * along_unit) * scale + load(rest + c, n), n);
      });
    }
  });
}

extern "C" void add(int threads, const Matrix<float>& input, const Matrix<Stored>& branch,
                    const Matrix<float>& output) {
  for_each(threads, input.rows, [&](int64_t row) {
    float *x = input[row], *sum = output[row];
    Stored* y = branch[row];
    along(input.columns, VECTOR { store(sum + c, load(x + c, n) + load(y + c, n), n); });
  });
}

// The processor's own fetching stops at the end of each page, which is about a row.
template <class... Item>
__attribute__((always_inline)) inline void fetch_ahead(const Item*... places) {
  (__builtin_prefetch(reinterpret_cast<const char*>(places) + 8192, 0, 2), ...);
}

inline Floats sigmoid(Floats x) {
  Floats bits = x * float(M_LOG2E);
  return 1 / (1 + power_of_two(-higher(all(-100), bits)));
}

extern "C" void gate(int threads, const Matrix<Stored>& both, const Matrix<Stored>& output) {
  for_each(threads, both.rows, [&](int64_t row) {
    Stored *gate = both[row], *up = gate + output.columns, *y = output[row];
    along(output.columns, VECTOR {
      fetch_ahead(gate + c, up + c, y + c);
      Floats x = load(gate + c, n);
      store(y + c, x * sigmoid(x) * load(up + c, n), n);
    });
  });
}

// In place: the input becomes its gradient, and the output's gradient the output.
extern "C" void gate_backward(int threads, const Matrix<Stored>& both,
                              const Matrix<Stored>& output) {
  for_each(threads, both.rows, [&](int64_t row) {
    Stored *gate = both[row], *up = gate + output.columns, *y = output[row];
    along(output.columns, VECTOR {
      fetch_ahead(gate + c, up + c, y + c);
      Floats x = load(gate + c, n), value = load(up + c, n), of_y = load(y + c, n);
      Floats open = sigmoid(x);
      store(y + c, x * open * value, n);
      store(up + c, of_y * x * open, n);
      store(gate + c, of_y * value * open * (1 + x * (1 - open)), n);
    });
  });
}

// Overwrites each row with exp(row - its maximum). A row of `totals` gets the maximum and the sum.
extern "C" void exponentiate(int threads, const Matrix<Stored>& logits,
                             const Matrix<float>& totals) {
  for_each(threads, logits.rows, [&](int64_t row) {
    Stored *x = logits[row], *next = logits[row + 1];
    Floats tops = all(-INFINITY), sums = {};
    along(logits.columns, VECTOR { tops = higher(load(x + c, n, -INFINITY), tops); });
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = std::max(top, tops[lane]);
    along(logits.columns, VECTOR {
      __builtin_prefetch(next + c, 0, 2);
      Floats power = power_of_two((load(x + c, n, -INFINITY) - top) * float(M_LOG2E));
      store(x + c, power, n), sums += power;
    });
    totals[row][0] = top, totals[row][1] = sum_of(sums);
  });
}
