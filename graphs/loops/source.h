// Pieces of CUDA source, from a type's name up to a loop's function.
#pragma once

#include <string>
#include <string_view>

#include "stepgraph/graphs/loops/chain.h"
#include "stepgraph/graphs/loops/tiling.h"

namespace stepgraph::loops {

std::string_view cuda_type(DType dtype);

/// A constant of this type, bit for bit.
std::string literal(double number, DType type);

/// How far element `count` of a view lies from its first.
std::string offset_of(const View& view, std::string_view count);

/// A value that needs no memory and no other thread. Value N is the variable vN.
std::string arithmetic(const Instruction& value);

/// Whether it is a float32 quotient or root of numbers that are inexact already, so that no `floor`
/// can count on its last bit.
bool may_approximate(const Loop& loop, const Instruction& value);
/// Such a value in a staged loop.
std::string approximation(const Instruction& value);

/// For profilers: its costlier instructions, and the size of its first loop. It cannot name a
/// layer, since equal layers share a kernel.
std::string name_of_kernel(const std::vector<Loop>& loops);

/// The body of a device function that runs a sound loop's share for one block. It has `block`, and
/// `operands`: the address of each access's first element. It calls `wait` before it touches what
/// earlier kernels write. In a chain it has instead its `multiplier`, which has begun, and calls
/// `look_ahead` once its own loads are under way.
std::string function_body(const Loop& loop, const Tiling& tiling, const Link& link);

/// Likewise for one that only asks the L2 cache for what a staged loop's block will load.
std::string prefetch_body(const Loop& loop, const Tiling& tiling, const Link& link);

}  // namespace stepgraph::loops
