#include "stepgraph/executor/follow/bad_indices.h"

#include <ATen/ATen.h>

#include "stepgraph/executor/follow/segment.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/torch_compat/dispatch_hook.h"

namespace stepgraph {

class IndexCheck {
 public:
  IndexCheck(const Tape& tape, const Tape::Mark& at) : tape_(tape), at_(at) {}

  bool fails() const {
    const auto [index, dimension, ignored] = call_at(at_).facts->index_places;
    const std::vector<Argument>& arguments = call_at(at_).node.arguments;
    const View* table = arguments[0].get<View>();
    if (!index || table == nullptr || table->sizes.empty()) return false;
    const auto rank = std::ssize(table->sizes);

    const auto* list = arguments[*index].get<Argument::List>();
    if (list == nullptr) {
      const int64_t classes = ignored && rank > 1 ? 1 : 0;
      const int64_t along = dimension ? *arguments[*dimension].get<int64_t>() : classes;
      return is_outside(arguments[*index], 0, table->sizes[(along + rank) % rank],
                        ignored ? arguments[*ignored].get<int64_t>() : nullptr);
    }
    size_t along = 0;
    for (const Argument& each : *list) {
      if (is_outside(each, -table->sizes[along], table->sizes[along])) return true;
      const View* view = each.get<View>();
      along += view != nullptr && size_of(view->dtype) == 1 ? view->sizes.size() : 1;  // a mask
    }
    return false;
  }

  static bool any_since(const Tape& tape, Tape::Mark at) {
    for (; at.entries < tape.entries_.size(); ++at.entries) {
      const KnownCall& call = *tape.entries_[at.entries].call;
      if (call.facts->checks_values && IndexCheck(tape, at).fails()) return true;
      at.operands += call.operands.size() + call.fresh.size();
      at.numbers += call.numbers;
    }
    return false;
  }

 private:
  static constexpr size_t most_calls = 64;

  const KnownCall& call_at(const Tape::Mark& at) const { return *tape_.entries_[at.entries].call; }

  bool is_outside(const Argument& given, int64_t first, int64_t end,
                  const int64_t* ignored = nullptr) const {
    const View* index = given.get<View>();
    if (index == nullptr || index->numel() == 0 ||
        (index->dtype != DType::i64 && index->dtype != DType::i32)) {
      return false;
    }
    const auto [value, offset] = tape_.operands_at(at_)[index->buffer];
    const DispatchHook::Suspend unseen;
    const c10::Storage storage = storage_now(value);
    if (!storage) return false;
    View view = *index;
    view.offset = offset / size_of(view.dtype);
    const at::Tensor values = tensor_on(storage, view);
    const at::Tensor outside = values.lt(first) | values.ge(end);
    return (ignored != nullptr ? outside & values.ne(*ignored) : outside).any().item<bool>();
  }

  // Null unless it is cheap to know.
  c10::Storage storage_now(int64_t value) const {
    const std::optional<Tape::Slice> slice = tape_.slice_for(value, at_, most_calls);
    if (!slice) return {};
    if (const c10::Storage& held = tape_.values_[value].held)  // which the tape is watching
      return borrowed(const_cast<void*>(held.data()), static_cast<int64_t>(held.nbytes()),
                      at::kCPU);
    try {
      return run_trace(slice->stretch.trace, slice->stretch.arguments, at::kCPU).at(0);
    } catch (const c10::Error&) {
      return {};  // it is thrown again when the tape runs
    }
  }

  const Tape& tape_;
  Tape::Mark at_;
};

bool has_bad_index(const Tape& tape, const Tape::Mark& since) {
  return IndexCheck::any_since(tape, since);
}

}  // namespace stepgraph
