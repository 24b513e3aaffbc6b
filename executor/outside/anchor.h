// Who holds the memory that graphs use. A graph has fixed addresses, and the caller may give a
// tensor other memory at any time, as `.data = ...` and torch::load do. Memory that the caller has
// taken out of the step and still holds is theirs: nothing here may write to it.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include <ATen/core/Tensor.h>

namespace stepgraph {

inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

/// The references to a tensor. Its Python object does not count if only the tensor holds that.
inline size_t owners_of(const at::Tensor& tensor) {
  return tensor.use_count() - tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference();
}
size_t owners_of(const c10::Storage& storage);

/// Where a tensor lies in its storage.
struct Layout {
  at::DimVector sizes;
  at::DimVector strides;
  int64_t offset = 0;
  at::ScalarType type = at::kFloat;

  static Layout of(const at::Tensor& tensor);
  bool describes(const at::Tensor& tensor) const {
    return tensor.storage_offset() == offset && tensor.scalar_type() == type &&
           tensor.sizes() == sizes && tensor.strides() == strides;
  }
  /// Whether the bytes from the first element to the last of each meet.
  bool overlaps(const Layout& other) const;
};

/// Keeps alive a storage that graphs use. All executors share one for each storage and hold it in
/// no other way, so its counts of references tell whether the caller still has it.
class Anchor {
 public:
  static std::shared_ptr<Anchor> of(const c10::Storage& storage);

  explicit Anchor(c10::Storage storage);

  /// Notes a tensor of the caller's on this storage. The result lasts as long as the anchor.
  const at::Tensor& add(const at::Tensor& tensor);

  const c10::StorageImpl* storage() const { return storage_.unsafeGetStorageImpl(); }

  /// Whether the tensor is on this storage. It takes no lock, since each replay asks.
  bool carries(const at::Tensor& tensor) const {
    return storage_.data() == address_ && storage_of(tensor) == storage_.unsafeGetStorageImpl();
  }

  /// Copies a tensor that has got new memory of its own back to `layout` in this storage, and
  /// returns true. It does nothing if the caller could still see that place.
  bool bring_back(const at::Tensor& tensor, const Layout& layout);

  /// Whether only executors still hold the storage.
  bool abandoned() const;

 private:
  /// Whether the caller can reach `place`, or without one any part of the storage.
  bool is_reachable(const Layout* place) const;

  c10::Storage storage_;
  const void* address_;
  mutable std::mutex mutex_;
  std::deque<at::Tensor> held_;
};

// Moments and gradients are stepgraph's memory, which the caller sees through an optimizer's state
// or `.grad`. The caller gets a handle of its own on them, so that stepgraph can tell when that has
// been kept, and move its own tensor out of the way.

/// Another tensor on the same memory.
at::Tensor make_handle(const at::Tensor& tensor);

/// Whether `tensor` is that handle, and is still on the memory of `own`.
inline bool is_handle(const at::Tensor& tensor, const at::Tensor& handle, const at::Tensor& own) {
  return handle.defined() && tensor.is_same(handle) && handle.is_alias_of(own);
}

/// Call it before `own` gets a value that eager would have put in a new tensor. If `handle` has
/// more owners than the `known` ones, or a view of it lives, their memory stays as it is: `own`
/// moves to a copy, `handle` is reset, and it returns true. Graphs then have to follow `own`.
bool leave_to_holders(const at::Tensor& own, at::Tensor& handle, size_t known = 1);

}  // namespace stepgraph
