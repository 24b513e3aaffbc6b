#include "stepgraph/executor/compiler/gradients.h"

#include <algorithm>
#include <unordered_set>

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "stepgraph/executor/outside/anchor.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/shared_by_key.h"
#include "stepgraph/support/text.h"

namespace stepgraph {

std::shared_ptr<Gradients::GradBuffer> Gradients::buffer_of(const at::Tensor& leaf) {
  // An entry that has a buffer also holds its leaf, so a live key is never another tensor's.
  static SharedByKey<GradBuffer> buffers;
  return buffers.get(
      leaf.unsafeGetTensorImpl(),
      [&] { return std::make_shared<GradBuffer>(GradBuffer{at::zeros_like(leaf)}); },
      [&](const GradBuffer& buffer) {
        return buffer.tensor.is_same_size(leaf) &&
               buffer.tensor.options().type_equal(leaf.options());
      });
}

Gradients::Gradients(const std::vector<StateKeeper::Leaf>& leaves,
                     const std::vector<at::Tensor>& consumed, bool keep)
    : keep_(keep) {
  std::unordered_set<const c10::TensorImpl*> is_consumed;
  for (const at::Tensor& tensor : consumed) is_consumed.insert(tensor.unsafeGetTensorImpl());
  // A step that only updates may be compiled before the step that gives it gradients has run.
  const auto has_one = [](const auto& leaf) { return leaf.receives || leaf.gradient.defined(); };
  const bool none_yet = std::ranges::none_of(leaves, has_one);
  for (const StateKeeper::Leaf& leaf : leaves) {
    const bool is = is_consumed.contains(leaf.tensor.unsafeGetTensorImpl());
    const bool has_gradient = has_one(leaf) || (is && none_yet && leaf.tensor.requires_grad());
    if (!has_gradient && !is) continue;
    entries_.push_back(
        {leaf.tensor, has_gradient ? buffer_of(leaf.tensor) : nullptr, is, leaf.receives});
  }
}

void Gradients::begin_run() const {
  for (const Entry& entry : entries_) {
    if (entry.buffer) entry.leaf.mutable_grad() = entry.buffer->tensor;
  }
}

void Gradients::end_recorded_run(const HasSeen& has_seen) {
  const c10::NoGradGuard no_grad;
  for (Entry& entry : entries_) {
    if (!entry.buffer) continue;
    const at::Tensor& buffer = entry.buffer->tensor;
    const at::Tensor& last = entry.leaf.grad();
    entry.read = has_seen(buffer);
    if (!last.defined()) {
      entry.end = End::cleared;
      if (entry.read) buffer.zero_();  // so that the next replay can start from none as it is
    } else if (last.is_same(buffer)) {
      entry.end = entry.read ? End::in_place : End::untouched;
    } else if (entry.consumed && !entry.read && !keep_) {
      entry.end = End::cleared;
    } else {
      entry.end = End::replaced;
      buffer.copy_(last);
    }
  }
}

void Gradients::end_run() const {
  const c10::NoGradGuard no_grad;
  for (const Entry& entry : entries_) {
    if (!entry.buffer) continue;
    const at::Tensor& last = entry.leaf.grad();
    if (!last.defined()) {
      entry.buffer->tensor.zero_();
    } else if (!last.is_same(entry.buffer->tensor)) {
      entry.buffer->tensor.copy_(last);
    }
  }
}

std::vector<at::Tensor> Gradients::leaves() const {
  return mapped(entries_, &Entry::leaf);
}

void Gradients::settle() {
  std::erase_if(entries_,
                [](const Entry& entry) { return entry.buffer && entry.end == End::untouched; });
  for (Entry& entry : entries_) {
    if (entry.end == End::cleared && !entry.read) entry.buffer.reset();
  }
}

bool Gradients::is_buffer(const void* address) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.buffer && entry.buffer->tensor.storage().data() == address;
  });
}

bool Gradients::before_replay() const {
  for (const Entry& entry : entries_) {
    if (entry.end == End::untouched && entry.leaf.grad().defined()) {
      throw Error(fmt::format(
          "A parameter of shape {} has a gradient, and had none when the step was compiled, so the "
          "graph does not update it. Clear it with zero_grad(), or compile again.",
          format_shape(entry.leaf.sizes())));
    }
    if (entry.consumed && entry.read && !entry.receives && !entry.leaf.grad().defined()) {
      throw Error(
          fmt::format("A parameter of shape {} has no gradient and gets none from the step, so "
                      "eager would skip it, and the graph was compiled to update it. Compile when "
                      "the gradients are as they will be before a replay.",
                      format_shape(entry.leaf.sizes())));
    }
  }
  bool moved = false;
  for (const Entry& entry : entries_) {
    if (!entry.buffer) continue;
    GradBuffer& buffer = *entry.buffer;
    const at::Tensor& given = entry.leaf.grad();
    const bool is_given = is_handle(given, buffer.handle, buffer.tensor);
    if (!(is_given && entry.end == End::in_place) &&
        leave_to_holders(buffer.tensor, buffer.handle, given.is_same(buffer.handle) ? 2 : 1)) {
      moved = buffer.hands_out_copies = true;
    }
    if (!entry.read) continue;
    if (!given.defined()) {
      if (!buffer.zero) buffer.tensor.zero_();
    } else if (!is_given) {
      buffer.tensor.copy_(given.detach());
    }
    buffer.zero = false;
  }
  return moved;
}

void Gradients::after_replay() const {
  for (const Entry& entry : entries_) {
    if (entry.end == End::untouched) continue;
    if (entry.buffer) entry.buffer->zero = entry.end == End::cleared;
    if (entry.end == End::cleared) {
      entry.leaf.mutable_grad().reset();
    } else {
      hand_out(entry);
    }
  }
}

void Gradients::hand_out(const Entry& entry) {
  GradBuffer& buffer = *entry.buffer;
  at::Tensor& gradient = entry.leaf.mutable_grad();
  if (is_handle(gradient, buffer.handle, buffer.tensor)) return;
  if (entry.end == End::in_place && gradient.defined() && gradient.layout() == at::kStrided &&
      (owners_of(gradient) > 1 || owners_of(gradient.storage()) > 1)) {
    gradient.detach().copy_(buffer.tensor);  // a tensor of the caller's, which eager adds to
  } else if (buffer.hands_out_copies) {
    gradient = buffer.tensor.clone();
  } else {
    if (!buffer.handle.defined()) buffer.handle = make_handle(buffer.tensor);
    gradient = buffer.handle;
  }
}

}  // namespace stepgraph
