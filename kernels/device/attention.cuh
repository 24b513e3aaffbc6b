// Attention over sequences so short that a block holds all of one head in shared memory. A team of
// warps takes some positions at a time. In backward it goes through the queries for those keys, and
// then through the keys for those queries. That works out each score twice, and adds nothing up
// across warps.
#pragma once

#include "attention_scores.cuh"
#include "attention_teams.cuh"

namespace stepgraph::device {

alignas(128) extern __shared__ char attention_shared[];

/// `Plan` has the sizes, the Team, and a Heads for each operand.
template <typename Plan>
class Attention {
  using T = typename Plan::T;
  using Team = typename Plan::Team;
  static constexpr int width = Plan::width, step = Team::step, span = 16 * Team::warps;
  static constexpr int query_rows = (Plan::queries + 15) / 16 * 16;
  static constexpr int key_rows = (Plan::keys + 15) / 16 * 16;
  static constexpr int threads = 32 * Team::warps * Plan::teams;
  static constexpr float rate = Plan::scale * log2_e;

  // A warp's 16 positions, as a left factor and as sums.
  using Rows = unsigned[width / 16][4];
  using Sums = float[width / 8][4];

 public:
  __device__ explicit Attention(void* const* operands) : operands_(operands) {}

  __device__ void forward() const {
    start_loads();
    finish_loads();
#pragma unroll 1
    for (int top = first_top(); top < Plan::queries; top += span * Plan::teams * Plan::blocks)
      attend(top);
  }

  __device__ void backward() const {
    start_loads();
    start_load<typename Plan::OutputGradient, Plan::queries>(5, gradients());
    note_rows();
    finish_loads();
#pragma unroll 1
    for (int top = first_top(); top < Plan::queries || top < Plan::keys;
         top += span * Plan::teams * Plan::blocks) {
      if (top < Plan::keys) go_through_queries(top);
      if (top < Plan::queries) go_through_keys(top);
    }
  }

 private:
  /// Some rows of the other side. Only the last stretch may reach past its end.
  template <int rows_, bool is_last_>
  struct Stretch {
    static constexpr int rows = rows_;
    static constexpr bool is_last = is_last_;
    int first;
  };

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int first_top() {
    const int team = __shfl_sync(~0U, threadIdx.x / 32 / Team::warps, 0);
    return (team * Plan::blocks + blockIdx.x % Plan::blocks) * span;
  }
  __device__ static int warp_top(int top) { return top + threadIdx.x / 32 % Team::warps * 16; }
  /// A thread has rows 0 and 1.
  __device__ static int position_of(int top, int row) {
    return warp_top(top) + 8 * row + lane() / 4;
  }

  __device__ static T* keys() { return reinterpret_cast<T*>(attention_shared); }
  __device__ static T* values() { return keys() + key_rows * width; }
  __device__ static T* queries() { return values() + key_rows * width; }
  __device__ static T* gradients() { return queries() + query_rows * width; }
  /// For each query, the logarithm of its total, and then its output times that one's gradient.
  __device__ static Pack<float, 2>* notes() {
    return reinterpret_cast<Pack<float, 2>*>(gradients() + query_rows * width);
  }

  template <typename Element, typename Layout>
  __device__ Element* at(int operand, int position) const {
    const unsigned head = blockIdx.x / Plan::blocks;
    return static_cast<Element*>(operands_[operand]) +
           Layout::start(head / Plan::heads, head % Plan::heads) + position * Layout::row_stride;
  }

  /// Those that have any of the rows from `first` up to `end`. The last has to stay outside the
  /// loop: there it keeps the own rows from the fault of ptxas that attention_streamed.cuh names.
  template <int rows, typename Visit>
  __device__ static void for_each_stretch(int first, int end, Visit visit) {
    constexpr int last = (rows - 1) / step * step;
#pragma unroll 1
    for (first = first / step * step; first < min(end, last); first += step)
      visit(Stretch<step, false>{first});
    if (end > last) visit(Stretch<rows - last, true>{last});
  }

  __device__ static int keys_seen(int top) { return Plan::is_causal ? top + span : key_rows; }

  template <typename Keys>
  __device__ static bool is_hidden(int top, int row, Keys stretch, int column) {
    const int key = stretch.first + column;
    return Plan::is_causal ? key > position_of(top, row) : Keys::is_last && key >= Plan::keys;
  }

  template <typename Layout, int length>
  __device__ void start_load(int operand, T* to) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < (length + 15) / 16 * 2 * width; i += threads) {
      const int row = i / width * 8 + i % 8, column = i % width / 8 * 8;
      start_copy(to + 8 * i, at<T, Layout>(operand, min(row, length - 1)) + column, row < length);
    }
  }

  __device__ void start_loads() const {
    await_earlier_kernels();
    start_load<typename Plan::Key, Plan::keys>(1, keys());
    start_load<typename Plan::Query, Plan::queries>(0, queries());
    start_load<typename Plan::Value, Plan::keys>(2, values());
  }

  __device__ static void finish_loads() {
    finish_copies();
    Team::publish();
    __syncthreads();
  }

  // Two threads take a row. A query past the last gets a total that makes all its weights 0.
  __device__ void note_rows() const {
#pragma unroll 2
    for (int i = threadIdx.x; i < 2 * query_rows; i += threads) {
      const int row = min(i / 2, Plan::queries - 1);
      const float logarithm = *at<float, typename Plan::Logs>(4, row);
      const float sum = inner_product<width, 2>(at<T, typename Plan::Output>(3, row),
                                                at<T, typename Plan::OutputGradient>(5, row));
      const bool is_real = i / 2 < Plan::queries;
      if (i % 2 == 0)
        notes()[i / 2] = {{is_real ? logarithm * log2_e : infinity(), is_real ? sum : 0}};
    }
  }

  // A warp that lies past the end takes the last rows again, and stores nothing.
  template <int rows>
  __device__ static void load_rows(Rows& own, const T* from, int top) {
    from += place_in_head<width>(min(warp_top(top), rows - 16) + lane() % 16, lane() / 16 * 8);
#pragma unroll
    for (int part = 0; part < width / 16; ++part)
      load_matrices<false>(own[part], from + place_in_head<width>(0, 16 * part));
  }

  template <typename Layout, int length>
  __device__ void store(int operand, int top, const Sums& sums, const float (&factors)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (position_of(top, row) >= length) continue;
      T* to = at<T, Layout>(operand, position_of(top, row)) + lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < width / 8; ++i) {
        *reinterpret_cast<unsigned*>(to + 8 * i) =
            pair_of(T(), sums[i][2 * row] * factors[row], sums[i][2 * row + 1] * factors[row]);
      }
    }
  }

  __device__ void attend(int top) const {
    Rows own;
    load_rows<query_rows>(own, queries(), top);
    Sums sums = {};
    RunningSoftmax<Plan> softmax;
    for_each_stretch<key_rows>(0, keys_seen(top), [&](auto stretch) {
      float scores[decltype(stretch)::rows / 8][4];
      Team::begin();
      Team::multiply_across(scores, own, keys() + stretch.first * width);
      Team::end(scores);
      for_each_sum(scores, [&](float& score, int row, int column) {
        if (is_hidden(top, row, stretch, column)) score = -infinity();
      });
      softmax.take(scores, sums);
      unsigned weights[decltype(stretch)::rows / 16][4];
      round_off<T>(weights, scores);
      Team::begin(sums, weights);
      Team::add_weighted(sums, weights, values() + stretch.first * width);
      Team::end(sums);
    });
    float factors[2], logarithms[2];
    softmax.finish(factors, logarithms);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (const int position = position_of(top, row); lane() % 4 == 0 && position < Plan::queries)
        *at<float, typename Plan::Logs>(4, position) = logarithms[row];
    }
    store<typename Plan::Output, Plan::queries>(3, top, sums, factors);
  }

  // Here the scores are transposed: their rows are keys.
  __device__ void go_through_queries(int top) const {
    Rows own_keys, own_values;
    load_rows<key_rows>(own_keys, keys(), top);
    load_rows<key_rows>(own_values, values(), top);
    Sums of_keys = {}, of_values = {};
    for_each_stretch<query_rows>(Plan::is_causal ? top : 0, query_rows, [&](auto stretch) {
      float scores[decltype(stretch)::rows / 8][4], slopes[decltype(stretch)::rows / 8][4];
      Team::begin();
      Team::multiply_across(scores, own_keys, queries() + stretch.first * width);
      Team::multiply_across(slopes, own_values, gradients() + stretch.first * width);
      Team::end(scores, slopes);
#pragma unroll
      for (int piece = 0; piece < decltype(stretch)::rows / 8; ++piece) {
        const int query = stretch.first + 8 * piece + lane() % 4 * 2;
        const auto noted = load_vector<float, 4>(4, notes()[query].words);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bool hidden = Plan::is_causal && query + i % 2 < position_of(top, i / 2);
          float& score = scores[piece][i];
          score = power_of_two(hidden ? -infinity() : score * rate - noted[i % 2 * 2]);
          slopes[piece][i] = score * (slopes[piece][i] - noted[i % 2 * 2 + 1]);
        }
      }
      unsigned weights[decltype(stretch)::rows / 16][4], of_scores[decltype(stretch)::rows / 16][4];
      round_off<T>(weights, scores);
      round_off<T>(of_scores, slopes);
      Team::begin(of_values, of_keys, weights, of_scores);
      Team::add_weighted(of_values, weights, gradients() + stretch.first * width);
      Team::add_weighted(of_keys, of_scores, queries() + stretch.first * width);
      Team::end(of_values, of_keys);
    });
    store<typename Plan::KeyGradient, Plan::keys>(7, top, of_keys, {Plan::scale, Plan::scale});
    store<typename Plan::ValueGradient, Plan::keys>(8, top, of_values, {1, 1});
  }

  __device__ void go_through_keys(int top) const {
    Rows own_queries, own_gradients;
    load_rows<query_rows>(own_queries, queries(), top);
    load_rows<query_rows>(own_gradients, gradients(), top);
    const Pack<float, 2> noted[2] = {notes()[min(position_of(top, 0), query_rows - 1)],
                                     notes()[min(position_of(top, 1), query_rows - 1)]};
    Sums of_queries = {};
    for_each_stretch<key_rows>(0, keys_seen(top), [&](auto stretch) {
      float scores[decltype(stretch)::rows / 8][4], slopes[decltype(stretch)::rows / 8][4];
      Team::begin();
      Team::multiply_across(scores, own_queries, keys() + stretch.first * width);
      Team::multiply_across(slopes, own_gradients, values() + stretch.first * width);
      Team::end(scores, slopes);
      int i = 0;
      for_each_sum(slopes, [&](float& slope, int row, int column) {
        const float weight = power_of_two(scores[i / 4][i % 4] * rate - noted[row][0]);
        slope = is_hidden(top, row, stretch, column) ? 0 : weight * (slope - noted[row][1]);
        ++i;
      });
      unsigned of_scores[decltype(stretch)::rows / 16][4];
      round_off<T>(of_scores, slopes);
      Team::begin(of_queries, of_scores);
      Team::add_weighted(of_queries, of_scores, keys() + stretch.first * width);
      Team::end(of_queries);
    });
    store<typename Plan::QueryGradient, Plan::queries>(6, top, of_queries,
                                                       {Plan::scale, Plan::scale});
  }

  void* const* operands_;
};

}  // namespace stepgraph::device
