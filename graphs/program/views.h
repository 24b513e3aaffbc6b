// Geometry of views. A view's elements are counted in the order of its sizes, last one fastest.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "stepgraph/graphs/program/program.h"

namespace stepgraph {

View contiguous_view(int buffer, DType dtype, const std::vector<int64_t>& sizes);

/// The same elements in the same order, in the fewest dimensions: one or more. Two views reach the
/// same element at each count if and only if these are equal.
View coalesced(const View& view);

View permuted(const View& view, const std::vector<int>& order);

View narrowed(View view, size_t dimension, int64_t start, int64_t size);

/// Broadcasts as ATen does. Nothing if the sizes do not allow that.
std::optional<View> expanded(const View& view, const std::vector<int64_t>& sizes);

/// The dimensions from the largest stride to the smallest.
std::vector<int> memory_order(const View& view);

/// The elements that it reaches, counting a broadcast one once.
int64_t distinct_elements(const View& view);

/// Whether it reaches its buffer's first elements one after another.
bool is_plain(const View& view);

/// Whether its last two dimensions are a matrix as BLAS takes one: by rows or by columns, with gaps
/// between those at most.
bool is_matrix(const View& view);

/// The same, and each of those rows or columns starts at a multiple of 16 bytes.
bool is_aligned_matrix(const View& view);

/// False only where the two surely share no byte.
bool may_overlap(const View& a, const View& b);

/// The elements of `layout` whose counts are the offsets that `view` reaches, in `view`'s order.
/// Nothing if strides cannot say that. Dimensions may be split.
std::optional<View> composed(const View& view, const View& layout);

/// A view as rows of `columns` elements: an element's offset is its row's plus its column's.
struct RowsAndColumns {
  View rows;
  View columns;
};

/// Nothing if the view's dimensions do not divide there.
std::optional<RowsAndColumns> split_at(const View& view, int64_t columns);

}  // namespace stepgraph
