// Attention over sequences of any length on Hopper. Backward has one kind of task for the gradients
// of keys and values, and one for those of queries. That works out each score twice, but nothing is
// added up in memory, so each run gives the same bits.
#pragma once

#include "attention_stream.cuh"
#include "attention_warpgroups.cuh"

namespace stepgraph::device {

/// `Plan` has the sizes, and a Heads for each operand. Backward's Scratch follows the operands.
template <typename Plan>
class StreamedAttention {
  using T = typename Plan::T;
  using Stream = AttentionStream<Plan>;
  static constexpr float rate = Plan::scale * log2_e;

  using Scores = float[8][4];
  using Weights = unsigned[4][4];
  using Sums = float[8 * Stream::boxes][4];

 public:
  __device__ explicit StreamedAttention(void* const* operands) : operands_(operands) {}

  __device__ void forward(const AttentionMaps& maps) {
    stream_.run(maps, nullptr, [&](const Task& task) { attend(task); });
  }

  /// Comes before backward. A block of 256 threads takes 32 queries.
  __device__ void prepare() const {
    constexpr unsigned halves = 2 * Scratch<Plan>::steps;
    const unsigned head = blockIdx.x / halves;
    const int query = blockIdx.x % halves * 32 + threadIdx.x / 8;
    const Task task{.batch = int(head / Plan::heads), .head = int(head % Plan::heads)};
    const int row = min(query, Plan::queries - 1);
    await_earlier_kernels();
    const float logarithm = *at<float, typename Plan::Logs>(4, task, row);
    const float product =
        inner_product<Plan::width, 8>(at<T, typename Plan::Output>(3, task, row),
                                      at<T, typename Plan::OutputGradient>(5, task, row));
    if (threadIdx.x % 8 != 0) return;
    Notes& notes = scratch()->notes[head][query / 64];
    notes.logarithms[query % 64] = query == row ? logarithm * log2_e : infinity();
    notes.products[query % 64] = query == row ? product : 0;
    if (head == 0 && query == 0) scratch()->tasks_taken = 0;
  }

  __device__ void backward(const AttentionMaps& maps) {
    stream_.run(maps, scratch(), [&](const Task& task) {
      if (task.owns_keys) {
        go_through_queries(task);
      } else {
        go_through_keys(task);
      }
    });
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int warp_top() { return threadIdx.x / 32 % 4 * 16; }
  /// Of the thread's row 0 or 1, among the team's.
  __device__ static int place_of(int row) { return warp_top() + 8 * row + lane() / 4; }
  /// Where 16 bytes of a row of 128 lie.
  __device__ static int swizzled(int row, int piece) { return 128 * row + 16 * (piece ^ row % 8); }

  __device__ int top_of(const Task& task) const { return task.top + 64 * stream_.team(); }
  __device__ Scratch<Plan>* scratch() const { return static_cast<Scratch<Plan>*>(operands_[9]); }

  template <typename Element, typename Layout>
  __device__ Element* at(int operand, const Task& task, int position) const {
    return static_cast<Element*>(operands_[operand]) + Layout::start(task.batch, task.head) +
           position * Layout::row_stride;
  }

  /// Starts each of the team's own rows times each of a slot's, or the same for the `second` ones.
  ///
  /// The own rows stay in shared memory. From registers backward is 4% faster, but the ptxas of
  /// CUDA 12.8 to 13.0 gives registers that only a loop's wgmma reads to the weights of the next
  /// one.
  __device__ void multiply_across(Scores& scores, int slot, bool second = false) const {
    const auto factor = [&](int of, int part) {
      return describe_factor<true>(stream_.rows(of, second), part / 4 * 256 + part % 4);
    };
    begin_products();
    start_product<0, 0>(T(), scores, factor(stream_.own(), 0), factor(slot, 0));
#pragma unroll
    for (int part = 1; part < (Plan::width + 15) / 16; ++part)
      start_product<1, 0>(T(), scores, factor(stream_.own(), part), factor(slot, part));
    commit_products();
  }

  /// The slopes are the outputs' gradients times the values. Their matmul is still running after
  /// this.
  __device__ void score_and_start_slopes(Scores& scores, Scores& slopes, int slot) const {
    multiply_across(scores, slot);
    multiply_across(slopes, slot, true);
    await_all_but<1>();
    pin(scores);
  }

  /// Starts to add the `rows`, each times its weight.
  __device__ static void add_weighted(Sums& sums, const Scores& wide, unsigned rows) {
    Weights weights;
    round_off<T>(weights, wide);
    pin(weights);
    begin_products();
#pragma unroll
    for (int i = 0; i < 4 * Stream::boxes; ++i) {
      start_product<1, 1>(T(), reinterpret_cast<Scores&>(sums[i / 4 * 8]), weights[i % 4],
                          describe_factor<false>(rows, i));
    }
    commit_products();
  }

  // Through shared memory, so that each row of a box is written at once.
  template <typename Layout, int length>
  __device__ void store(int operand, const Task& task, Sums& sums,
                        const float (&factors)[2]) const {
    pin(sums);
    for_each_sum(sums, [&](float& sum, int row, int) { sum *= factors[row]; });
    char* const buffer = stream_.warps_own();
#pragma unroll
    for (int box = 0; box < Stream::boxes; ++box) {
      Weights rounded;
      round_off<T>(rounded, reinterpret_cast<Scores&>(sums[8 * box]));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_matrices(shared_address(buffer) + swizzled(lane() % 16, 2 * i + lane() / 16),
                       rounded[i]);
      __syncwarp();
      const int column = 64 * box + lane() % 8 * 8;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 4 * i + lane() / 8, position = top_of(task) + warp_top() + row;
        if (position >= length || column >= Plan::width) continue;
        *reinterpret_cast<uint4*>(at<T, Layout>(operand, task, position) + column) =
            *reinterpret_cast<const uint4*>(buffer + swizzled(row, lane() % 8));
      }
    }
  }

  /// Gives `take` the steps of keys that the team's queries see.
  template <typename Take>
  __device__ void for_keys_seen(const Task& task, Take take) {
    const int top = top_of(task);
    stream_.go_through(task, 0,
                       top >= Plan::queries ? 0
                       : Plan::is_causal    ? top / 64 + 1
                                            : task.end,
                       take);
  }

  __device__ void hide_keys(Scores& scores, const Task& task, int step) const {
    if (Plan::is_causal ? 64 * step != top_of(task)
                        : Plan::keys % 64 == 0 || step != Plan::keys / 64)
      return;
    for_each_sum(scores, [&](float& score, int row, int column) {
      if (Plan::is_causal ? column > place_of(row) : column >= Plan::keys % 64) score = -infinity();
    });
  }

  __device__ void attend(const Task& task) {
    Sums sums = {};
    RunningSoftmax<Plan> softmax;
    for_keys_seen(task, [&](int slot, int step, auto release_last) {
      Scores scores;
      multiply_across(scores, slot);
      await_all_but<0>();
      pin(scores), pin(sums);
      release_last();
      hide_keys(scores, task, step);
      softmax.take(scores, sums);
      pin(sums);
      add_weighted(sums, scores, stream_.rows(slot, true));
    });
    stream_.release(stream_.own());
    float factors[2], logarithms[2];
    softmax.finish(factors, logarithms);
    store<typename Plan::Output, Plan::queries>(3, task, sums, factors);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (const int query = top_of(task) + place_of(row); lane() % 4 == 0 && query < Plan::queries)
        *at<float, typename Plan::Logs>(4, task, query) = logarithms[row];
    }
  }

  // Here the scores are transposed: their rows are keys.
  __device__ void go_through_queries(const Task& task) {
    Sums of_keys = {}, of_values = {};
    pin(of_keys), pin(of_values);
    const int top = top_of(task);
    const auto take = [&](int slot, int step, auto release_last) {
      const Notes& notes = stream_.notes(slot);
      Scores scores, slopes;
      score_and_start_slopes(scores, slopes, slot);
      release_last();
      if (Plan::is_causal && 64 * step == top) {
        for_each_sum(scores, [&](float& score, int row, int column) {
          if (column < place_of(row)) score = -infinity();
        });
      }
      for_each_sum(scores, [&](float& score, int, int column) {
        score = power_of_two(score * rate - notes.logarithms[column]);
      });
      add_weighted(of_values, scores, stream_.rows(slot, true));
      await_all_but<1>();
      pin(slopes);
      int i = 0;
      for_each_sum(slopes, [&](float& slope, int, int column) {
        slope = scores[i / 4][i % 4] * (slope - notes.products[column]);
        ++i;
      });
      add_weighted(of_keys, slopes, stream_.rows(slot));
    };
    const int first = top >= Plan::keys ? task.end : Plan::is_causal ? top / 64 : 0;
#pragma unroll 1
    for (int i = 0; i < Tasks<Plan>::group; ++i) stream_.go_through(task, first, task.end, take);
    stream_.release(stream_.own());
    store<typename Plan::KeyGradient, Plan::keys>(7, task, of_keys, {Plan::scale, Plan::scale});
    store<typename Plan::ValueGradient, Plan::keys>(8, task, of_values, {1, 1});
  }

  __device__ void go_through_keys(const Task& task) {
    const Notes& notes = stream_.notes(stream_.own());
    const float logarithms[2] = {notes.logarithms[place_of(0)], notes.logarithms[place_of(1)]};
    const float products[2] = {notes.products[place_of(0)], notes.products[place_of(1)]};
    Sums of_queries = {};
    pin(of_queries);
    for_keys_seen(task, [&](int slot, int step, auto release_last) {
      Scores scores, slopes;
      score_and_start_slopes(scores, slopes, slot);
      release_last();
      hide_keys(scores, task, step);
      for_each_sum(scores, [&](float& score, int row, int) {
        score = power_of_two(score * rate - logarithms[row]);
      });
      pin(scores);
      await_all_but<0>();
      pin(slopes);
      int i = 0;
      for_each_sum(slopes, [&](float& slope, int row, int) {
        slope = scores[i / 4][i % 4] * (slope - products[row]);
        ++i;
      });
      add_weighted(of_queries, slopes, stream_.rows(slot));
    });
    stream_.release(stream_.own());
    store<typename Plan::QueryGradient, Plan::queries>(6, task, of_queries,
                                                       {Plan::scale, Plan::scale});
  }

  void* const* operands_;
  Stream stream_;
};

}  // namespace stepgraph::device
