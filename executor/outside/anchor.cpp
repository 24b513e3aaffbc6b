#include "stepgraph/executor/outside/anchor.h"

#include <algorithm>
#include <utility>

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "stepgraph/support/shared_by_key.h"

namespace stepgraph {

size_t owners_of(const c10::Storage& storage) {
  if (!storage) return 0;
  return storage.use_count() - storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference();
}

Layout Layout::of(const at::Tensor& tensor) {
  return {at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()), tensor.storage_offset(),
          tensor.scalar_type()};
}

bool Layout::overlaps(const Layout& other) const {
  const auto starts_before_end = [](const Layout& a, const Layout& b) {
    return a.offset * c10::elementSize(a.type) <
           at::detail::computeStorageNbytes(b.sizes, b.strides, c10::elementSize(b.type), b.offset);
  };
  return starts_before_end(*this, other) && starts_before_end(other, *this);
}

std::shared_ptr<Anchor> Anchor::of(const c10::Storage& storage) {
  static SharedByKey<Anchor> anchors;
  return anchors.get(
      storage.unsafeGetStorageImpl(), [&] { return std::make_shared<Anchor>(storage); },
      [&](const Anchor& anchor) { return anchor.address_ == storage.data(); });
}

Anchor::Anchor(c10::Storage storage) : storage_(std::move(storage)), address_(storage_.data()) {}

const at::Tensor& Anchor::add(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const auto known =
      std::ranges::find_if(held_, [&](const at::Tensor& held) { return held.is_same(tensor); });
  return known != held_.end() ? *known : held_.emplace_back(tensor);
}

bool Anchor::bring_back(const at::Tensor& tensor, const Layout& layout) {
  const std::scoped_lock lock(mutex_);
  // A storage that cannot be resized is somebody else's memory, such as a NumPy array's.
  if (storage_.data() != address_ || !storage_.resizable() || is_reachable(&layout) ||
      owners_of(tensor.storage()) != 1 || tensor.sizes() != layout.sizes ||
      tensor.scalar_type() != layout.type || tensor.device() != storage_.device()) {
    return false;
  }
  const c10::NoGradGuard no_grad;
  tensor.set_data(at::empty({0}, tensor.options())
                      .set_(storage_, layout.offset, layout.sizes, layout.strides)
                      .copy_(tensor));
  tensor.unsafeGetTensorImpl()->bump_version();
  return true;
}

bool Anchor::abandoned() const {
  const std::scoped_lock lock(mutex_);
  return !is_reachable(nullptr);
}

bool Anchor::is_reachable(const Layout* place) const {
  size_t own = 1;
  for (const at::Tensor& held : held_) {
    if (storage_of(held) != storage_.unsafeGetStorageImpl()) continue;
    if (owners_of(held) > 1 && (place == nullptr || place->overlaps(Layout::of(held)))) return true;
    ++own;
  }
  return owners_of(storage_) > own;
}

at::Tensor make_handle(const at::Tensor& tensor) {
  const c10::InferenceMode has_a_version(false);
  const c10::NoGradGuard no_grad;
  return at::empty({0}, tensor.options()).set_(tensor);
}

bool leave_to_holders(const at::Tensor& own, at::Tensor& handle, size_t known) {
  if (!handle.defined()) return false;
  const std::shared_ptr<Anchor> anchor = Anchor::of(own.storage());
  constexpr size_t storage_owners = 3;  // the two tensors and the anchor
  if (owners_of(handle) <= known && handle.is_alias_of(own) &&
      owners_of(own.storage()) <= storage_owners) {
    return false;
  }
  const c10::InferenceMode has_a_version(own.is_inference());
  own.set_data(own.clone());
  handle.reset();
  return true;
}

}  // namespace stepgraph
