// stepgraph's own operators, as the passes see them: each one's name and its arguments' places.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "stepgraph/graphs/program/program.h"

namespace stepgraph::own_calls {

struct AllReduce {
  static constexpr std::string_view op = "stepgraph::all_reduce_";
  /// The same arguments, and a rank gets only its Shard of each tensor.
  static constexpr std::string_view sharded_op = "stepgraph::reduce_shards_";
  enum : uint8_t { tensors, reduction, communicator, joined, bf16, weight, timeout };
};

struct Gate {
  static constexpr std::string_view op = "stepgraph::gate_";
  enum : uint8_t { gates, communicators };
};

struct ClipFactor {
  static constexpr std::string_view op = "stepgraph::clip_factor";
  enum : uint8_t { gradients, limit };
};

/// The two halves of that call. The first writes each gradient's partial sums from its start on.
struct PartialSquares {
  static constexpr std::string_view op = "stepgraph::partial_squares_";
  /// (sums, limit)
  static constexpr std::string_view finishing_op = "stepgraph::clip_factor_of_sums";
  enum : uint8_t { sums, gradients, starts };
};

struct Scale {
  static constexpr std::string_view op = "stepgraph::scale_";
  enum : uint8_t { tensors, factor };
};

struct Update {
  static constexpr std::string_view op = "stepgraph::update_";
  enum : uint8_t {
    parameters,
    gradients,
    moments,
    coefficients,
    factor,
    gates,
    rows,
    copies,
    rule
  };
};

/// The update of tables' rows: those with a mark or, given no gradients, the others.
struct UpdateRows {
  static constexpr std::string_view op = "stepgraph::update_rows_";
  /// (gradients, marks, share): zeroes the rows with a mark.
  static constexpr std::string_view zero_op = "stepgraph::zero_rows_";
  enum : uint8_t { tables, gradients, moments, coefficients, rows, marks, rule, share };
};

struct Matmul {
  static constexpr std::string_view op = "stepgraph::matmul_";
  /// The first three arguments. It adds the product to `out`, which is float32.
  static constexpr std::string_view adding_op = "stepgraph::add_matmul_";
  enum : uint8_t { out, left, right, bias, relu };

  static bool is_bare(const Node& call) {
    return call.arguments[bias].get<View>() == nullptr && !*call.arguments[relu].get<bool>();
  }
};

/// Writes the `scale` at which the `largest` magnitude in `matrix` just fits FP8, and `matrix` /
/// `scale` laid out by rows, by columns or both. Either may be none.
struct Quantize {
  static constexpr std::string_view op = "stepgraph::quantize_";
  enum : uint8_t { by_rows, by_columns, scale, matrix, largest };
};

/// The product of FP8 factors, the left by rows and the right by columns, times their scales. The
/// bias may be none.
struct ScaledMatmul {
  static constexpr std::string_view op = "stepgraph::scaled_matmul_";
  enum : uint8_t { out, left, right, left_scale, right_scale, bias, fast_accumulation };
};

/// A convolution over images or one of its gradients, by generated kernels.
struct Convolution {
  static constexpr std::string_view op = "stepgraph::convolution_";
  /// The same by the fastest of cuDNN's plans.
  static constexpr std::string_view cudnn_op = "stepgraph::cudnn_convolution_";
  static constexpr std::string_view signature =
      "(Tensor(a!) input, Tensor(b!) weight, Tensor(c!) output, Tensor? bias, int[2] stride, "
      "int[2] padding, int[2] dilation, int groups, int wanted) -> ()";
  /// The one that is written is computed from the others. The bias may be none.
  enum : uint8_t { input, weight, output, bias, stride, padding, dilation, groups, wanted };
};

/// Max pooling with the channels last. `winners` has each maximum's tap in its window, as a byte.
/// In backward the input and the output stand for their gradients.
struct MaxPool {
  static constexpr std::string_view op = "stepgraph::max_pool_";
  enum : uint8_t { input, output, winners, taps, stride, padding, backward };
};

/// A stable sort of a vector of integers.
struct Sort {
  static constexpr std::string_view op = "stepgraph::sort_";
  enum : uint8_t { values, indices, keys, descending };
};

/// Generated attention, or its backward.
struct Attention {
  static constexpr std::string_view op = "stepgraph::attention_";
  enum : uint8_t {
    written,
    read,
    is_causal,
    scale,
    blocks_each_head,
    in_warpgroups,
    streaming_teams
  };
};

/// (rows, device): row N has the GPU generator's seed, and Philox's counter at the offset 4 N.
inline constexpr std::string_view philox_counters_op = "stepgraph::philox_counters";
inline constexpr std::string_view sum_squares_op = "stepgraph::sum_squares";
inline constexpr std::string_view as_is_op = "stepgraph::as_is";
inline constexpr std::string_view advance_op = "stepgraph::advance_";
inline constexpr std::string_view count_step_op = "stepgraph::count_step_";
/// A collective of torch.distributed.
inline constexpr std::string_view stock_collective_op = "stepgraph::distributed_";
inline constexpr std::string_view all_gather_op = "stepgraph::all_gather_";
/// (tensor): the end and the start of a storage's memory. Neither becomes a node.
inline constexpr std::string_view free_storage_op = "stepgraph::free_storage";
inline constexpr std::string_view allocate_storage_op = "stepgraph::allocate_storage";
/// The scope of an update's calls, and of the all-gather that ends a sharded one.
inline constexpr std::string_view optimizer_scope = "optimizer";

/// Bucket N's reduction has the scope `bucket.N`.
inline constexpr std::string_view bucket_scope = "bucket";

inline const Argument::List& list_at(const Node& node, size_t place) {
  return *node.arguments[place].get<Argument::List>();
}

/// A height and a width, of which a list may give one for both.
inline std::array<int64_t, 2> pair_at(const Node& node, size_t place) {
  const Argument::List& given = list_at(node, place);
  return {*given.front().get<int64_t>(), *given.back().get<int64_t>()};
}

inline const View& view_at(const Node& node, size_t place) {
  return *node.arguments[place].get<View>();
}

/// Whether it is an all-reduce, sharded or not, of more than one tensor.
inline bool reduces_many(const Node& node) {
  return (node.op == AllReduce::op || node.op == AllReduce::sharded_op) &&
         list_at(node, AllReduce::tensors).size() > 1;
}

}  // namespace stepgraph::own_calls
