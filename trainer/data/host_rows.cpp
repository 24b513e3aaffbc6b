#include "stepgraph/trainer/data/host_rows.h"

#include <algorithm>
#include <cstring>

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

int64_t entry_bytes(const Column& column) {
  return c10::multiply_integers(column[0].sizes().slice(1)) * column[0].element_size();
}

// Small rows cost a wait for memory each, unless it is asked for them early.
void copy_whole_rows(const at::Tensor& from, std::span<const int64_t> starts, int64_t bytes,
                     char* to) {
  constexpr size_t rows_ahead = 16;
  const auto* first = static_cast<const char*>(from.const_data_ptr());
  for (size_t i = 0; i < starts.size(); ++i, to += bytes) {
    if (i + rows_ahead < starts.size()) __builtin_prefetch(first + starts[i + rows_ahead] * bytes);
    std::memcpy(to, first + starts[i] * bytes, bytes);
  }
}

// A window may run from one file into the next.
void copy_windows(const Column& column, std::span<const int64_t> starts, int64_t span, char* to) {
  const int64_t bytes = entry_bytes(column);
  std::vector<int64_t> ends{0};
  for (const at::Tensor& part : column) ends.push_back(ends.back() + part.size(0));
  for (const int64_t start : starts) {
    for (int64_t next = start; next < start + span;) {
      const size_t part = std::ranges::upper_bound(ends, next) - ends.begin() - 1;
      const int64_t count = std::min(start + span, ends[part + 1]) - next;
      const auto* first = static_cast<const char*>(column[part].const_data_ptr());
      std::memcpy(to, first + (next - ends[part]) * bytes, count * bytes);
      to += count * bytes;
      next += count;
    }
  }
}

void copy_column(const Column& column, std::span<const int64_t> starts, int64_t span,
                 at::Tensor to) {
  if (span > 1) {
    copy_windows(column, starts, span, static_cast<char*>(to.data_ptr()));
  } else if (column[0].is_contiguous()) {
    copy_whole_rows(column[0], starts, entry_bytes(column), static_cast<char*>(to.data_ptr()));
  } else {
    for (int64_t i = 0; i < std::ssize(starts); ++i) to[i].copy_(column[0][starts[i]]);
  }
}

}  // namespace

int64_t HostRows::bytes() const {
  if (!selection_.takes_all()) return rows_ * bytes_each_row();
  int64_t total = 0;
  for (const Column& column : columns_) {
    for (const at::Tensor& part : column) total += part.size(0) * entry_bytes(column);
  }
  return total;
}

int64_t HostRows::bytes_each_row() const {
  int64_t total = 0;
  for (const Column& column : columns_) total += span_ * entry_bytes(column);
  return total;
}

std::vector<at::Tensor> HostRows::make_room(int64_t rows, at::TensorOptions options) const {
  return mapped(columns_, [&](const Column& column) {
    std::vector<int64_t> shape = column[0].sizes().vec();
    shape[0] = rows;
    if (span_ > 1) shape.push_back(span_);
    return at::empty(shape, options.dtype(column[0].dtype()));
  });
}

void HostRows::copy(std::span<const int64_t> starts, const std::vector<at::Tensor>& room,
                    int64_t first) const {
  std::vector<int64_t> places(starts.size());
  std::ranges::transform(starts, places.begin(), [&](int64_t start) { return selection_[start]; });
  for (size_t i = 0; i < columns_.size(); ++i)
    copy_column(columns_[i], places, span_, room[i].slice(0, first));
}

}  // namespace stepgraph
