// Causal attention and its gradient, block by block as in FlashAttention-2 (Dao, 2023).
// Scores are held as [key][query], so that a softmax needs no sums across a vector's lanes.

#include <cmath>
#include <memory>

#include "products.h"
#include "shares.h"

constexpr int BLOCK = 64;
constexpr int STRIDE = LANES * PER_WORD;
constexpr int WIDTH = (HEAD_DIM + STRIDE - 1) / STRIDE * STRIDE;  // A head, padded with zeros.
constexpr int QUERY_VECTORS = BLOCK / LANES;
const float SCALE = 1 / std::sqrt(float(HEAD_DIM)), SCALE_IN_BITS = SCALE * float(M_LOG2E);

using Positions = Tile<BLOCK, WIDTH>;
using Features = Tile<WIDTH, BLOCK>;
using Scores = Tile<BLOCK, BLOCK>;
using PackedRows = Tile<BLOCK, WIDTH / PER_WORD>;
using PackedColumns = Tile<BLOCK / PER_WORD, WIDTH>;
using PackedFeatures = Tile<WIDTH / PER_WORD, BLOCK>;
using PackedByFeature = Tile<WIDTH, BLOCK / PER_WORD>;

struct Tensor {  // [sequences, heads, length, HEAD_DIM], with the first three strides.
  Stored* data;
  int64_t sequence, head, position;
};

struct Problem {
  Tensor queries, keys, values, output, of_output, of_queries, of_keys, of_values;
  const int32_t* first_keys;  // [sequences, length]: where each query's document begins. Or null.
  float* log_sums;            // [sequences, heads, length], to base 2.
  const float *cos, *sin;     // [rotations, length, HEAD_DIM / 2], for queries and keys. Or null.
  int32_t sequences, heads, key_heads, length, rotations, threads;
};

// One query head of one sequence. Heads share nothing, so the threads do not affect the result.
struct Head {
  const Problem& p;
  int sequence, head, key_head, blocks;
  float* log_sums;
  Integers first_keys[QUERY_VECTORS];
  int earliest_key, latest_first_key;
  Upcoming upcoming;

  Head(const Problem& p, int index)
      : p(p), sequence(index / p.heads), head(index % p.heads),
        key_head(head / (p.heads / p.key_heads)), blocks((p.length + BLOCK - 1) / BLOCK),
        log_sums(p.log_sums + int64_t(index) * p.length) {}

  int rows_in(int block) const { return std::min(BLOCK, p.length - block * BLOCK); }

  Stored* row(const Tensor& t, int which_head, int position) const {
    return t.data + sequence * t.sequence + which_head * t.head + position * t.position;
  }

  void load(const Tensor& t, int which_head, int block, Positions& tile) const {
    tile.load(row(t, which_head, block * BLOCK), t.position, rows_in(block), HEAD_DIM);
  }

  void store(const Tensor& t, int block, const Positions& tile, float factor) const {
    tile.store(row(t, head, block * BLOCK), t.position, rows_in(block), HEAD_DIM, factor);
  }

  void expect(const Tensor& t, int which_head, int block) {
    if (block < blocks)
      upcoming.add({row(t, which_head, block * BLOCK), t.position, rows_in(block)});
  }

  void expect_inputs(int block) {
    upcoming.clear(), expect(p.queries, head, block);
    expect(p.keys, key_head, block), expect(p.values, key_head, block);
  }

  // Pairs each feature with the one half a head on. A direction of -1 turns a gradient back.
  void rotate(Positions& tile, int block, float direction) const {
    constexpr int half = HEAD_DIM / 2;
    int64_t start = (int64_t(sequence % p.rotations) * p.length + block * BLOCK) * half;
    for (int r = 0; p.cos && r < rows_in(block); r++) {
      const float *cos = p.cos + start + r * half, *sin = p.sin + start + r * half;
      float* x = tile.row(r);
#pragma omp simd
      for (int d = 0; d < half; d++) {
        float first = x[d], second = x[half + d], turn = sin[d] * direction;
        x[d] = first * cos[d] - second * turn, x[half + d] = second * cos[d] + first * turn;
      }
    }
  }

  void find_documents(int block) {
    int32_t* firsts = reinterpret_cast<int32_t*>(first_keys);
    for (int r = 0; r < BLOCK; r++) {
      int64_t query = int64_t(sequence) * p.length + std::min(block * BLOCK + r, p.length - 1);
      firsts[r] = p.first_keys ? p.first_keys[query] : 0;
    }
    earliest_key = firsts[0], latest_first_key = firsts[BLOCK - 1];
  }

  // The scores of a block of keys for a block of queries, with -inf for the unseen.
  void score(const PackedRows& keys, int key_block, const PackedFeatures& queries, int block,
             Scores& scores) {
    multiply<SET>(keys, queries, scores, upcoming);
    if (key_block < block && key_block * BLOCK >= latest_first_key) return;
    for (int r = 0, key = key_block * BLOCK; r < BLOCK; r++, key++)
      for (int v = 0; v < QUERY_VECTORS; v++) {
        Integers query = block * BLOCK + v * LANES + lane_numbers();
        Floats earlier = key <= query ? scores.at[r][v] : all(-INFINITY);
        scores.at[r][v] = key >= first_keys[v] ? earlier : all(-INFINITY);
      }
  }
};

struct ForwardKeys {
  PackedRows keys;
  PackedByFeature values;
};

static void forward(Head h, ForwardKeys* packed) {
  const Problem& p = h.p;
  Positions tile;
  PackedFeatures queries;
  Scores scores;
  Tile<BLOCK / PER_WORD, BLOCK> weights;
  for (int block = 0; block < h.blocks; block++) {
    h.load(p.keys, h.key_head, block, tile), h.rotate(tile, block, 1);
    tile.pack_along_rows(packed[block].keys);
    h.load(p.values, h.key_head, block, tile), tile.pack_transposed_as_left(packed[block].values);
    h.load(p.queries, h.head, block, tile), h.rotate(tile, block, 1);
    tile.pack_transposed(queries);
    h.find_documents(block);
    h.expect_inputs(block + 1), h.expect(p.output, h.head, block);

    Features output = {};
    Floats tops[QUERY_VECTORS], sums[QUERY_VECTORS] = {};
    std::fill_n(tops, QUERY_VECTORS, all(-1e30f));
    for (int key_block = h.earliest_key / BLOCK; key_block <= block; key_block++) {
      h.score(packed[key_block].keys, key_block, queries, block, scores);
      Floats highest[QUERY_VECTORS];
      std::copy_n(scores.at[0], QUERY_VECTORS, highest);
      for (int r = 1; r < BLOCK; r++)
        for (int v = 0; v < QUERY_VECTORS; v++) highest[v] = higher(scores.at[r][v], highest[v]);
      for (int v = 0; v < QUERY_VECTORS; v++) {
        Floats top = higher(highest[v] * SCALE_IN_BITS, tops[v]);
        Floats shrink = power_of_two(tops[v] - top), sum = {};
        for (int d = 0; d < WIDTH; d++) output.at[d][v] *= shrink;
        for (int r = 0; r < BLOCK; r += PER_WORD) {
          Floats pair[PER_WORD];
          for (int i = 0; i < PER_WORD; i++)
            sum += pair[i] = power_of_two(scores.at[r + i][v] * SCALE_IN_BITS - top);
          weights.at[r / PER_WORD][v] = side_by_side(pair[0], pair[PER_WORD - 1]);
        }
        tops[v] = top, sums[v] = sums[v] * shrink + sum;
      }
      multiply<ADD>(packed[key_block].values, weights, output, h.upcoming);
    }

    for (int v = 0; v < QUERY_VECTORS; v++)
      for (int d = 0; d < WIDTH; d++) output.at[d][v] *= 1 / sums[v];
    output.transpose(tile), h.store(p.output, block, tile, 1);
    for (int r = 0; r < h.rows_in(block); r++)
      h.log_sums[block * BLOCK + r] =
          tops[r / LANES][r % LANES] + std::log2(sums[r / LANES][r % LANES]);
  }
}

struct BackwardKeys {
  PackedRows keys, values;
  PackedByFeature keys_by_feature;
  Positions of_keys, of_values;
};

static void backward(Head h, BackwardKeys* packed) {
  const Problem& p = h.p;
  Positions tile, output;
  PackedFeatures queries, of_output;
  PackedColumns queries_by_column, of_output_by_column;
  Scores scores, of_scores;
  Tile<BLOCK, BLOCK / PER_WORD> by_row;
  Tile<BLOCK / PER_WORD, BLOCK> by_column;
  for (int block = 0; block < h.blocks; block++) {
    BackwardKeys& own = packed[block];
    own.of_keys = own.of_values = {};
    h.load(p.keys, h.key_head, block, tile), h.rotate(tile, block, 1);
    tile.pack_along_rows(own.keys), tile.pack_transposed_as_left(own.keys_by_feature);
    h.load(p.values, h.key_head, block, tile), tile.pack_along_rows(own.values);
    h.load(p.queries, h.head, block, tile), h.rotate(tile, block, 1);
    tile.pack_transposed(queries), tile.pack_along_columns(queries_by_column);
    h.load(p.of_output, h.head, block, tile);
    tile.pack_transposed(of_output), tile.pack_along_columns(of_output_by_column);
    h.find_documents(block);
    h.expect_inputs(block + 1), h.expect(p.of_output, h.head, block + 1);
    h.expect(p.output, h.head, block + 1), h.expect(p.of_queries, h.head, block);

    // The softmax's gradient takes away each query's output times that output's gradient.
    Floats expected[QUERY_VECTORS] = {}, log_sums[QUERY_VECTORS] = {};
    Features of_queries;
    h.load(p.output, h.head, block, output);
    for (int r = 0; r < BLOCK; r++)
      for (int v = 0; v < Positions::VECTORS; v++) output.at[r][v] *= tile.at[r][v];
    output.transpose(of_queries);
    for (int d = 0; d < WIDTH; d++)
      for (int v = 0; v < QUERY_VECTORS; v++) expected[v] += of_queries.at[d][v];
    std::memcpy(log_sums, h.log_sums + block * BLOCK, h.rows_in(block) * sizeof(float));

    of_queries = {};
    for (int key_block = h.earliest_key / BLOCK; key_block <= block; key_block++) {
      BackwardKeys& met = packed[key_block];
      h.score(met.keys, key_block, queries, block, scores);
      for (int r = 0; r < BLOCK; r++)
        for (int v = 0; v < QUERY_VECTORS; v++)
          scores.at[r][v] = power_of_two(scores.at[r][v] * SCALE_IN_BITS - log_sums[v]);
      multiply<ADD>(scores.as_left(by_row), of_output_by_column, met.of_values, h.upcoming);

      multiply<SET>(met.values, of_output, of_scores, h.upcoming);
      for (int r = 0; r < BLOCK; r++)
        for (int v = 0; v < QUERY_VECTORS; v++)
          of_scores.at[r][v] = scores.at[r][v] * (of_scores.at[r][v] - expected[v]);
      multiply<ADD>(of_scores.as_left(by_row), queries_by_column, met.of_keys, h.upcoming);
      multiply<ADD>(met.keys_by_feature, of_scores.as_right(by_column), of_queries, h.upcoming);
    }
    of_queries.transpose(tile), h.rotate(tile, block, -1);
    h.store(p.of_queries, block, tile, SCALE);
  }
  for (int block = 0; block < h.blocks; block++) {
    h.rotate(packed[block].of_keys, block, -1);
    h.store(p.of_keys, block, packed[block].of_keys, SCALE);
    h.store(p.of_values, block, packed[block].of_values, 1);
  }
}

template <class Keys>
static void for_each_head(const Problem& p, void (*work)(Head, Keys*)) {
  Shares heads(p.threads, p.sequences * p.heads);
#pragma omp parallel num_threads(p.threads)
  {
    [[maybe_unused]] MatrixRegisters registers;
    std::unique_ptr<Keys[]> packed(new Keys[(p.length + BLOCK - 1) / BLOCK]);
    heads.work_through([&](int64_t index) { work(Head(p, index), packed.get()); });
  }
}

extern "C" void attention_forward(const Problem* p) { for_each_head(*p, forward); }
extern "C" void attention_backward(const Problem* p) { for_each_head(*p, backward); }
