// Pieces of CUDA source.
#pragma once

#include <string>
#include <string_view>

#include "stepgraph/graphs/program/loop.h"

namespace stepgraph::loops {

std::string_view cuda_type(DType dtype);

/// A constant of this type, bit for bit.
std::string literal(double number, DType type);

/// How far element `count` of a view lies from its first.
std::string offset_of(const View& view, std::string_view count);

/// A value that needs no memory and no other thread. Value N is the variable vN.
std::string arithmetic(const Instruction& value);

}  // namespace stepgraph::loops
