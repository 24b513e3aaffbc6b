#pragma once

#include <memory>

namespace stepgraph {

/// A word, at first 0, that the host writes with a plain store and kernels on the current GPU read.
///
/// A store needs no stream, so a stuck one cannot hold it up. Where the GPU shares managed memory
/// with the host while it runs, it reads a copy of its own, which the driver drops before a store
/// lands. Elsewhere it reads pinned memory, which costs a kernel about 1.3 µs more.
std::shared_ptr<int> make_device_flag();

}  // namespace stepgraph
