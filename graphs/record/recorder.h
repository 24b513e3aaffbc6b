// Makes a Program of one run of a step. It sees each call below autograd and autocast, and knows
// values by their storage. What a graph could not repeat is refused here, with the line that it
// came from.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stepgraph/graphs/program/program.h"
#include "stepgraph/graphs/record/origins.h"
#include "stepgraph/graphs/record/state_keeper.h"
#include "stepgraph/graphs/record/storage_map.h"
#include "stepgraph/torch_compat/capture.h"

namespace stepgraph {

struct Recording {
  Program program;
  /// By buffer: set for the inputs, which come first, and for the outside buffers.
  std::vector<c10::Storage> storages;
  /// The tensors through which the step reached the outside buffers.
  std::unordered_map<const c10::TensorImpl*, at::Tensor> outside_tensors;
  /// The tensors on the host that calls took by value, with the first such call.
  std::unordered_map<const c10::StorageImpl*, std::pair<at::Tensor, std::string>> host_scalars;
};

/// Turns one run of a step into a Program. On the CPU the step runs for real. On a GPU it runs
/// inside a capture that is thrown away, so nothing executes and libraries take the path that they
/// take under capture.
class Recorder {
 public:
  using Step = std::function<std::vector<at::Tensor>(const Recorder&)>;

  /// `step` reads `inputs`, and returns its outputs. Throws CompileError for a call that a graph
  /// cannot repeat, and unless the step is to be captured `as_is`, for work that no call shows.
  static Recording record(StateKeeper& keeper, const std::vector<at::Tensor>& inputs,
                          const Step& step, bool as_is = false);

  /// Whether a call so far has had this tensor's storage.
  bool has_seen(const at::Tensor& tensor) const;

 private:
  explicit Recorder(StateKeeper& keeper) : keeper_(keeper), device_(keeper.device()) {}

  void run(const Step& step);
  void on_call(Call& call);
  void refuse_host_traffic(const Call& call, const Node& node) const;
  void refuse_unseen_launches(std::span<const cudaGraphNode_t> last_nodes, const Node* next) const;
  std::span<const cudaGraphNode_t> last_nodes() const;
  c10::ArrayRef<c10::IValue> execute(Call& call, Node& node);
  void add_node(const Call& call, Node node, const std::vector<at::Tensor>& results);
  void check_written(const View& view, const at::Tensor& tensor, const Node& node);

  bool on_device(const at::Tensor& tensor) const;
  int add_buffer(const c10::Storage& storage, Buffer::Role role);
  View view_of(const at::Tensor& tensor, const Node& node);
  Argument convert(const c10::IValue& value, bool written, const Node& node);
  Argument convert_tensor(const at::Tensor& tensor, bool written, const Node& node);

  StateKeeper& keeper_;
  c10::Device device_;
  bool as_is_ = false;
  Origins origins_;
  Recording recording_;
  StorageMap<int> buffers_;
  std::unordered_set<int> unwritten_;  // from `empty`, and not written by a call since
  StorageMap<bool> unused_host_results_;

  // Only on a GPU.
  const StreamCapture* capture_ = nullptr;
  std::unordered_set<cudaGraphNode_t> ends_of_calls_;
};

/// Throws CompileError unless two recordings of one step are the same. What differs is something
/// that the host decides, and that a graph would freeze.
void check_repeats(const Recording& first, const Recording& second);

}  // namespace stepgraph
