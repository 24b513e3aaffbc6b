#pragma once

#include <memory>
#include <utility>

#include <c10/util/intrusive_ptr.h>

namespace stepgraph {

/// The same object, for a header that need not know its type.
template <typename T>
std::shared_ptr<T> as_shared(c10::intrusive_ptr<T> owner) {
  T* const object = owner.get();
  return {std::make_shared<c10::intrusive_ptr<T>>(std::move(owner)), object};
}

}  // namespace stepgraph
