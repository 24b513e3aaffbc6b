#include "stepgraph/graphs/record/recorder.h"

#include <algorithm>
#include <unordered_set>

#include <fmt/format.h>

#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/record/origins.h"
#include "stepgraph/graphs/record/stand_ins.h"
#include "stepgraph/graphs/record/storage_map.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/error.h"
#include "stepgraph/torch_compat/capture.h"

namespace stepgraph {
namespace {

// What the recorder fills `empty` tensors with on the CPU, to see writes that no call made.
constexpr uint8_t unwritten_byte = 0xA5;

[[noreturn]] void refuse_complex_number(const Node& node) {
  throw CompileError(
      fmt::format("{} takes a complex number, which stepgraph cannot record. Make it a tensor "
                  "on the step's device before compiling.",
                  node.label()));
}

bool is_a_norm(const Program& program, int buffer) {
  return std::ranges::any_of(program.nodes, [&](const Node& node) {
    return (node.op.starts_with("aten::norm.") || node.op == "aten::linalg_vector_norm") &&
           node.results[0] && node.results[0]->buffer == buffer;
  });
}

class Recorder {
 public:
  Recorder(StateKeeper& keeper, bool as_is)
      : keeper_(keeper), device_(keeper.device()), as_is_(as_is) {}

  Recording record(const std::vector<at::Tensor>& inputs, const RecordedStep& step) && {
    for (const at::Tensor& input : inputs) add_buffer(input.storage(), Buffer::Role::input);
    if (!device_.is_cuda()) {
      run(step);
      return std::move(recording_);
    }

    const auto stream = c10::cuda::getCurrentCUDAStream(device_.index());
    const at::Tensor words = generator_words(keeper_.generators().size(), device_);
    GraphPool pool(device_.index());
    const StreamCapture capture(stream, pool, keeper_.generators(), words);
    capture_ = &capture;
    run(step);
    refuse_unseen_launches(last_nodes(), nullptr);
    refuse_unseen_launches(capture.leaves(), nullptr);
    recording_.program.draws = capture.offsets();
    return std::move(recording_);
  }

 private:
  void run(const RecordedStep& step) {
    const auto run_and_note_outputs = [&] {
      const Node end{.op = "The step's output"};
      for (const at::Tensor& returned : step(std::bind_front(&Recorder::has_seen, this))) {
        const at::Tensor output = is_lazy(returned) ? resolved(returned.detach()) : returned;
        if (!on_device(output)) {
          throw CompileError(
              fmt::format("The step returns a tensor that is not on {}. Return only tensors that "
                          "it computed there.",
                          device_.str()));
        }
        const at::Tensor dense = output.detach().contiguous();
        recording_.program.outputs.push_back(view_of(dense, end));
      }
    };
    keeper_.run(run_and_note_outputs, [&](Call& call) { on_call(call); });
    attribute_gradient_sums(recording_.program);
  }

  bool has_seen(const at::Tensor& tensor) const {
    return buffers_.find(tensor.storage()) != nullptr;
  }

  bool on_device(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.device() == device_ && !tensor._is_zerotensor() &&
           !tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  void on_call(Call& call) {
    Node node = origins_.locate(call);
    refuse_host_traffic(call, node);
    refuse_unseen_launches(last_nodes(), &node);
    const std::vector<at::Tensor> results = tensors_in(execute(call, node));
    for (cudaGraphNode_t last : last_nodes()) ends_of_calls_.insert(last);

    const auto here = [&](const at::Tensor& tensor) { return on_device(tensor); };
    if (node.effect == Effect::collective || std::ranges::any_of(results, here) ||
        std::ranges::any_of(tensors_in(call.arguments()), here)) {
      add_node(call, std::move(node), results);
    }
  }

  // Refusing before the call runs leaves the capture healthy.
  void refuse_host_traffic(const Call& call, const Node& node) const {
    const std::vector<at::Tensor> tensors = tensors_in(call.arguments());
    const bool from_device = std::ranges::any_of(tensors, [&](auto& t) { return on_device(t); });
    const c10::IValue& target = call.argument("device");
    const bool converts =
        node.op == "aten::_to_copy" && target.isDevice() && !target.toDevice().is_meta();
    const bool copies = node.op == "aten::copy_";
    const bool leaves = (converts && target.toDevice().type() != device_.type()) ||
                        (copies && !on_device(tensors[0]));
    if (from_device && (call.reads_back() || leaves)) {
      const int* read = tensors[0].has_storage() ? buffers_.find(tensors[0].storage()) : nullptr;
      const bool clips = read != nullptr && is_a_norm(recording_.program, *read);
      throw CompileError(fmt::format(
          "{} hands the host a value, or a shape that depends on values, and a graph cannot stop "
          "for that. Return the tensor and read it after the replay. To select by value, use "
          "where() or multiply by a mask.{}",
          node.label(),
          clips ? " In place of clip_grad_norm_, call stepgraph::clip_grad_norm." : ""));
    }
    if (!device_.is_cuda() || call.only_allocates() || call.is_bookkeeping()) return;
    if (!from_device && !(converts && target.toDevice().is_cuda())) return;
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || on_device(tensor)) continue;
      if (tensor.is_cpu() && tensor.dim() == 0 && !converts && !copies) continue;
      throw CompileError(
          fmt::format("{} uploads a tensor from {} that outlives the step or differs from run to "
                      "run, and a graph would keep one value of it. Move the tensor to {} before "
                      "compiling, or pass it as an input.",
                      node.label(), tensor.device().str(), device_.str()));
    }
  }

  std::span<const cudaGraphNode_t> last_nodes() const {
    if (capture_ == nullptr) return {};
    return capture_->last_nodes(c10::cuda::getCurrentCUDAStream(device_.index()));
  }

  // A launch that no call made is among the last nodes when the next call follows it, or else a
  // leaf at the end. Counting the graph's nodes at each call would take quadratic time.
  void refuse_unseen_launches(std::span<const cudaGraphNode_t> last_nodes, const Node* next) const {
    const auto seen = [&](cudaGraphNode_t node) { return ends_of_calls_.contains(node); };
    if (as_is_ || std::ranges::all_of(last_nodes, seen)) return;
    throw CompileError(fmt::format(
        "Just before {}, the step put work on the GPU without going through torch's dispatcher, so "
        "stepgraph cannot tell what it reads and writes. Wrap that part in stepgraph's as_is, "
        "register it as a custom operator, or capture the whole step with the option `as_is`.",
        next != nullptr ? next->label() : "the end of the step"));
  }

  c10::ArrayRef<c10::IValue> execute(Call& call, Node& node) {
    if (call.is_collective()) node.effect = Effect::collective;
    if (node.op == own_calls::as_is_op) node.effect = Effect::other;
    if (capture_ == nullptr) {
      if (call.is_random()) node.effect = Effect::host_random;
      return keeper_.run_call(call, node.label());
    }
    if (call.is_collective() && call.schema().returns().empty()) {
      call.skip();  // NCCL would keep resources for a graph that never runs
      return {};
    }

    const std::vector<int64_t> offsets = capture_->offsets();
    c10::ArrayRef<c10::IValue> results;
    try {
      results = call.run();
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& error) {
      throw CompileError(
          fmt::format("{} ran eagerly but cannot be captured, most likely because it waits for the "
                      "GPU. Move it out of the step, or use another operator. Torch said: {}",
                      node.label(), error.what_without_backtrace()));
    }
    const std::vector<int64_t> moved = capture_->offsets();
    for (int i = 0; i < std::ssize(offsets); ++i) {
      if (moved[i] != offsets[i]) node.draw = Draw{i, offsets[i]};
    }
    return results;
  }

  void add_node(const Call& call, Node node, const std::vector<at::Tensor>& results) {
    if (call.only_allocates()) {
      if (!on_device(results[0]) || has_seen(results[0])) return;
      unwritten_.insert(add_buffer(results[0].storage(), Buffer::Role::temporary));
      if (capture_ == nullptr) bytes_on(results[0].storage()).fill_(unwritten_byte);
      return;
    }

    if (node.op == own_calls::allocate_storage_op)
      add_buffer(call.arguments()[0].toTensor().storage(), Buffer::Role::temporary);

    // The arguments are looked at after the call, which may have resized those that it writes.
    bool acts = false;
    for (const at::Tensor& tensor : tensors_in(call.arguments())) {
      if (on_device(tensor)) view_of(tensor, node);
    }
    if (call.is_bookkeeping()) return;
    for (size_t i = 0; i < call.arguments().size(); ++i) acts = acts || call.writes(i);

    const auto first_new = static_cast<int>(recording_.program.buffers.size());
    for (const at::Tensor& result : results) {
      std::optional<View>& view = node.results.emplace_back();
      if (!on_device(result)) {
        // Attention returns its random state on the host where it draws nothing, and never sets it.
        if (result.defined() && has_trait(node.op, Trait::attention)) {
          unused_host_results_.add(result.storage(), true);
        }
        continue;
      }
      if (result.has_storage() && !has_seen(result)) {
        add_buffer(result.storage(), Buffer::Role::temporary);
      }
      view = view_of(result, node);
      if (view->buffer < first_new) view.reset();
      acts = acts || view.has_value();
    }
    if (!acts && !call.schema().returns().empty()) return;  // a view, or a question about shapes
    if (!acts && node.effect == Effect::none) node.effect = Effect::other;

    for (size_t i = 0; i < call.arguments().size(); ++i) {
      node.arguments.push_back(convert(call.arguments()[i], call.writes(i), node));
    }
    // The CPU has no TF32, but with that switch its plan is the one that a GPU would start from.
    const MathMode math = current_math_mode();
    node.math = device_.is_cuda() ? math
                                  : MathMode{.tf32_matmul = math.tf32_matmul,
                                             .deterministic = math.deterministic};
    recording_.program.nodes.push_back(std::move(node));
  }

  int add_buffer(const c10::Storage& storage, Buffer::Role role) {
    const auto id = static_cast<int>(recording_.program.buffers.size());
    recording_.program.buffers.push_back({role, static_cast<int64_t>(storage.nbytes())});
    recording_.storages.push_back(role == Buffer::Role::temporary ? c10::Storage() : storage);
    buffers_.set(storage, id);
    return id;
  }

  View view_of(const at::Tensor& tensor, const Node& node) {
    if (tensor.layout() != at::kStrided || tensor.is_nested() || !tensor.has_storage()) {
      throw CompileError(
          fmt::format("{} has a sparse or nested tensor, and stepgraph compiles only strided ones. "
                      "Use a dense tensor.",
                      node.label()));
    }
    const int* known = buffers_.find(tensor.storage());
    const int id = known != nullptr ? *known : add_buffer(tensor.storage(), Buffer::Role::outside);
    Buffer& buffer = recording_.program.buffers[id];
    const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
    if (buffer.role != Buffer::Role::temporary && bytes != buffer.bytes) {
      throw CompileError(fmt::format(
          "{} resizes a tensor that outlives the step. Give it its final size before compiling.",
          node.label()));
    }
    buffer.bytes = std::max(buffer.bytes, bytes);
    if (buffer.role == Buffer::Role::outside) {
      recording_.outside_tensors.try_emplace(tensor.unsafeGetTensorImpl(), tensor);
    }
    return stepgraph::view_of(tensor, id);
  }

  void check_written(const View& view, const at::Tensor& tensor, const Node& node) {
    if (!unwritten_.contains(view.buffer) || view.numel() == 0) return;
    if (capture_ == nullptr && !view.written &&
        bytes_on(tensor.storage()).ne(unwritten_byte).any().item<bool>()) {
      throw CompileError(
          fmt::format("{} reads a tensor that the host filled through a pointer, as torch::tensor "
                      "does with a vector, and a replay would not fill it. Make it before "
                      "compiling, or pass it as an input.",
                      node.label()));
    }
    unwritten_.erase(view.buffer);
  }

  Argument convert_tensor(const at::Tensor& tensor, bool written, const Node& node) {
    if (!tensor.defined()) return {UndefinedTensor()};
    if (is_lazy(tensor)) {
      throw CompileError(
          fmt::format("{} writes a lazily conjugated, negated or zero tensor, or takes one in a "
                      "list. Clone that tensor first.",
                      node.label()));
    }
    if (on_device(tensor)) {
      View view = view_of(tensor, node);
      view.written = written;
      // A call may take an unwritten tensor for its shape alone. Its lifetime then starts here.
      const bool first_use = unwritten_.contains(view.buffer);
      check_written(view, tensor, node);
      view.written = written || first_use;
      return {std::move(view)};
    }
    if (!tensor.is_cpu() || tensor.dim() != 0 || written) {
      throw CompileError(fmt::format("{} mixes tensors on {} and {}. Keep the step on one device.",
                                     node.label(), tensor.device().str(), device_.str()));
    }
    if (tensor.is_complex()) refuse_complex_number(node);
    if (unused_host_results_.find(tensor.storage()) != nullptr) {
      return {HostScalar{.dtype = to_dtype(tensor.scalar_type())}};
    }
    recording_.host_scalars.try_emplace(tensor.storage().unsafeGetStorageImpl(), tensor,
                                        node.label());
    return {host_scalar(tensor)};
  }

  Argument convert(const c10::IValue& value, bool written, const Node& node) {
    if (value.isNone()) return {};
    if (value.isTensor()) return convert_tensor(value.toTensor(), written, node);
    if (value.isBool()) return {value.toBool()};
    if (value.isInt()) return {value.toInt()};
    if (value.isDouble()) return {value.toDouble()};
    if (value.isComplexDouble()) refuse_complex_number(node);
    if (value.isString()) return {value.toStringRef()};
    if (value.isDevice() && value.toDevice().type() == device_.type()) return {StepDevice()};
    if (value.isList()) {
      Argument::List list;
      for (const c10::IValue& item : value.toListRef())
        list.push_back(convert(item, written, node));
      return {std::move(list)};
    }
    if (value.isGenerator()) {
      const std::vector<at::Generator>& known = keeper_.generators();
      const auto found = std::ranges::find(known, value.toGenerator());
      if (found != known.end()) return {GeneratorRef{static_cast<int>(found - known.begin())}};
    }
    throw CompileError(
        fmt::format("{} takes an argument of the kind {}, which stepgraph cannot record. Move the "
                    "call out of the step, or pass a tensor.",
                    node.label(), value.tagKind()));
  }

  StateKeeper& keeper_;
  c10::Device device_;
  bool as_is_;
  Origins origins_;
  Recording recording_;
  StorageMap<int> buffers_;
  std::unordered_set<int> unwritten_;  // from `empty`, and not written by a call since
  StorageMap<bool> unused_host_results_;

  // Only on a GPU.
  const StreamCapture* capture_ = nullptr;
  std::unordered_set<cudaGraphNode_t> ends_of_calls_;
};

}  // namespace

Recording record_step(StateKeeper& keeper, const std::vector<at::Tensor>& inputs,
                      const RecordedStep& step, bool as_is) {
  return Recorder(keeper, as_is).record(inputs, step);
}

}  // namespace stepgraph
