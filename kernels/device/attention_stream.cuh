// How the rows of attention over long sequences get to the warpgroups of a block on Hopper. Each of
// its teams owns 64 positions of one side, queries or keys, and the other side streams past them in
// steps of 64. One more warpgroup copies, and the block stays for many such tasks.
#pragma once

#include "attention_scores.cuh"
#include "hopper.cuh"

namespace stepgraph::device {

alignas(16) extern __shared__ char streamed_shared[];

/// Of the queries, the keys, the values and the output's gradient.
struct AttentionMaps {
  TensorMap at[4];
};

/// The positions from `top` on of one head, with the other side's steps from `first` up to `end`.
struct Task {
  bool owns_keys;
  int batch, head, top, first, end;
};

template <typename Plan>
struct Tasks {
  static constexpr int span = 64 * Plan::teams;
  static constexpr int group = Plan::heads / Plan::key_heads;  ///< the heads that share their keys
  static constexpr int query_spans = (Plan::queries + span - 1) / span;
  static constexpr int key_spans = Plan::is_backward ? (Plan::keys + span - 1) / span : 0;
  static constexpr int each_group = key_spans + group * query_spans;
  static constexpr int groups = Plan::batch * Plan::key_heads;
  static constexpr int count = groups * each_group;

  /// Causal tasks differ in length, and the longest of a side come first, so that the blocks end
  /// together. Otherwise a group's tasks go together, and find each other's rows in the L2 cache.
  __device__ static Task at(unsigned number) {
    const int own = Plan::is_causal ? number % groups : number / each_group;
    const int rank = Plan::is_causal ? number / groups : number % each_group;
    const int batch = own / Plan::key_heads, head = own % Plan::key_heads;
    if (rank < key_spans) {
      const int first = Plan::is_causal ? rank * Plan::teams : 0;
      return {true, batch, head, rank * span, first, (Plan::queries + 63) / 64};
    }
    const int top = (query_spans - 1 - (rank - key_spans) / group) * span;
    const int seen = Plan::is_causal ? min(top + span, Plan::keys) : Plan::keys;
    return {false, batch, head * group + (rank - key_spans) % group, top, 0, (seen + 63) / 64};
  }
};

/// What backward needs of 64 queries. One past the last has a total that makes its weights 0.
struct alignas(16) Notes {
  float logarithms[64];  ///< of the totals, to base 2
  float products[64];    ///< of each output with its gradient
};

/// Backward's own memory. A kernel before it fills this in.
template <typename Plan>
struct Scratch {
  static constexpr int steps = Tasks<Plan>::query_spans * Plan::teams;

  unsigned tasks_taken;
  Notes notes[Plan::batch * Plan::heads][steps];
};

/// A slot of shared memory has 64 keys and their values, or 64 queries, which in backward come with
/// their outputs' gradients and their notes. The first slots are the ring of the steps. Then each
/// team has `Plan::owned`, which its tasks take in turn.
template <typename Plan>
class AttentionStream {
  using All = Tasks<Plan>;
  static constexpr int slots = Plan::stages + Plan::teams * Plan::owned;

 public:
  static constexpr int boxes = (Plan::width + 63) / 64;  ///< of 64 × 64 elements, side by side
  static constexpr int rows_bytes = boxes * 8192;

  /// Gives `use` each task in each team's threads. It has to release the team's own slot.
  template <typename Use>
  __device__ void run(const AttentionMaps& maps, Scratch<Plan>* scratch, Use use) {
    constexpr int had = 512 / (Plan::teams + 1) / 8 * 8;
    constexpr int copying = Plan::teams > 2 ? 32 : boxes == 1 ? 40 : 24;
    if (threadIdx.x < slots) {
      filled(threadIdx.x).start(1);
      used(threadIdx.x).start(threadIdx.x < Plan::stages ? 128 * Plan::teams : 128);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    if (threadIdx.x / 32 == 1 && threadIdx.x % 32 < 3 + Plan::is_backward)
      prefetch_map(maps.at[threadIdx.x % 32]);
    __syncthreads();
    await_earlier_kernels();
    if (team_ < Plan::teams) {
      set_registers<had, (had + (had - copying) / Plan::teams) / 8 * 8>();
#pragma unroll 1
      for (;; ++turn_) {
        filled(own()).await(turn_ / Plan::owned % 2);
        const int number = __shfl_sync(~0U, rest().numbers[own()], 0);
        if (number >= All::count) break;
        use(All::at(number));
      }
    } else {
      set_registers<had, copying>();
      if (threadIdx.x % 128 == 0) copy(maps, scratch);
    }
  }

  __device__ int team() const { return team_; }
  /// The slot with the team's rows of this task.
  __device__ int own() const { return slot_of(team_); }
  /// The address of a slot's keys or queries, or with `second` of what comes with them.
  __device__ unsigned rows(int slot, bool second = false) const {
    return address_ + (rows_before(slot) + second) * rows_bytes;
  }
  __device__ const Notes& notes(int slot) const { return rest().notes[slot]; }
  /// 16 rows of 128 bytes that only this warp uses.
  __device__ char* warps_own() const { return rest().of_warps[threadIdx.x / 32]; }

  /// Where only wgmma has read the slot, one thread can speak for its warp.
  __device__ void release(int slot, bool threads_read_it = true) const {
    if (threads_read_it) return used(slot).arrive();
    __syncwarp();
    if (threadIdx.x % 32 == 0) used(slot).arrive_for(32);
  }

  /// Lets a task's steps pass, and gives `take` those from `first` up to `end`: the slot, the step,
  /// and what to call once the matmuls of the step before have ended. All end before this returns.
  template <typename Take>
  __device__ void go_through(const Task& task, int first, int end, Take take) {
    skip(first - task.first);
    int last = 0;
#pragma unroll 1
    for (int step = first; step < end; ++step, advance()) {
      filled(slot_).await(parity_);
      take(slot_, step, [&] {
        if (step > first) release(last, task.owns_keys);
      });
      // With wide heads the next scores need the registers of these weights.
      if (Plan::is_backward && boxes > 1) await_all_but<0>();
      last = slot_;
    }
    await_all_but<0>();
    if (end > first) release(last, task.owns_keys);
    skip(task.end - end);
  }

 private:
  __device__ static constexpr int rows_before(int slot) {
    return slot + (Plan::is_backward || slot < Plan::stages ? slot : Plan::stages);
  }

  // What follows the slots' rows.
  struct Rest {
    char of_warps[4 * Plan::teams][2048];
    Notes notes[slots];
    unsigned long long barriers[slots][2];
    int numbers[slots];  // of the tasks
  };
  static_assert(1024 + rows_before(slots) * rows_bytes + sizeof(Rest) <= Plan::shared_bytes);

  __device__ char* pointer_to(unsigned address) const { return shared_ + (address - address_); }
  __device__ Rest& rest() const { return *reinterpret_cast<Rest*>(pointer_to(rows(slots))); }
  __device__ Barrier filled(int slot) const { return {shared_address(&rest().barriers[slot][0])}; }
  __device__ Barrier used(int slot) const { return {shared_address(&rest().barriers[slot][1])}; }

  __device__ int slot_of(int team) const {
    return Plan::stages + team * Plan::owned + turn_ % Plan::owned;
  }

  __device__ void advance() {
    if (++slot_ == Plan::stages) slot_ = 0, parity_ ^= 1;
  }

  __device__ void skip(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, advance()) {
      filled(slot_).await(parity_);
      release(slot_, false);
    }
  }

  // Backward's tasks differ more in length and run beside other kernels, so whoever is free takes
  // the next. Forward has no memory to count in, and deals them out back and forth.
  __device__ static int next_task(int number, Scratch<Plan>* scratch) {
    if constexpr (Plan::is_backward) return gridDim.x + atomicAdd(&scratch->tasks_taken, 1);
    return number + 2 * (gridDim.x - number % gridDim.x) - 1;
  }

  __device__ void copy(const AttentionMaps& maps, Scratch<Plan>* scratch) {
#pragma unroll 1
    for (int number = blockIdx.x;; number = next_task(number, scratch), ++turn_) {
      const Task task = All::at(min(number, All::count - 1));
      const auto fill = [&](int slot, bool of_keys, int head, int step) {
        const bool has_notes = Plan::is_backward && !of_keys;
        const int parts = of_keys || has_notes ? 2 : 1;
        filled(slot).arrive_before(parts * rows_bytes + has_notes * sizeof(Notes));
#pragma unroll
        for (int box = 0; box < 2 * boxes; ++box) {
          if (box >= parts * boxes) break;
          copy_box(rows(slot) + 8192 * box, maps.at[of_keys ? 1 + box / boxes : box / boxes * 3],
                   {box % boxes * 64, 64 * step, head, task.batch}, filled(slot));
        }
        if (!has_notes) return;
        copy_bytes(shared_address(&notes(slot)),
                   &scratch->notes[task.batch * Plan::heads + head][step], sizeof(Notes),
                   filled(slot));
      };
#pragma unroll 1
      for (int team = 0; team < Plan::teams; ++team) {
        const int slot = slot_of(team);
        used(slot).await(turn_ / Plan::owned % 2 ^ 1);
        rest().numbers[slot] = number;
        if (number >= All::count) filled(slot).arrive();
        if (number < All::count) fill(slot, task.owns_keys, task.head, task.top / 64 + team);
      }
      if (number >= All::count) return;
      const int first_head = task.owns_keys ? task.head * All::group : task.head / All::group;
#pragma unroll 1
      for (int i = 0; i < (task.owns_keys ? All::group : 1); ++i) {
#pragma unroll 1
        for (int step = task.first; step < task.end; ++step, advance()) {
          used(slot_).await(parity_ ^ 1);
          fill(slot_, !task.owns_keys, first_head + i, step);
        }
      }
    }
  }

  char* shared_ = streamed_shared + (0U - shared_address(streamed_shared)) % 1024;
  unsigned address_ = shared_address(shared_);
  int team_ = __shfl_sync(~0U, threadIdx.x / 128, 0);
  unsigned turn_ = 0;  // the tasks so far
  int slot_ = 0;
  unsigned parity_ = 0;
};

}  // namespace stepgraph::device
