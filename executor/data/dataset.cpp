#include "stepgraph/executor/data/dataset.h"

#include <ATen/ATen.h>

#include "stepgraph/executor/data/sources/sources.h"

namespace stepgraph {
namespace {

// Torch indexes no unsigned type but the smallest, so the bits travel as signed ones.
at::ScalarType indexable(at::ScalarType type) {
  if (type == at::kUInt16) return at::kShort;
  if (type == at::kUInt32) return at::kInt;
  return type == at::kUInt64 ? at::kLong : type;
}

// Part by part, since the host may have no room for the whole beside its mapped files.
at::Tensor join_on(c10::Device device, const Column& column) {
  if (column.size() == 1) return column[0].to(device);
  std::vector<int64_t> sizes = column[0].sizes().vec();
  sizes[0] = 0;
  for (const at::Tensor& part : column) sizes[0] += part.size(0);
  at::Tensor whole = at::empty(sizes, column[0].options().device(device));
  int64_t next = 0;
  for (const at::Tensor& part : column) {
    whole.narrow(0, next, part.size(0)).copy_(part);
    next += part.size(0);
  }
  return whole;
}

}  // namespace

std::vector<at::Tensor> Dataset::stored(Split split, c10::Device device) const {
  std::vector<at::Tensor> joined;
  for (const Column& column : columns(split)) joined.push_back(join_on(device, column));
  return joined;
}

std::vector<at::Tensor> Dataset::gather(const std::vector<at::Tensor>& stored,
                                        const at::Tensor& starts) const {
  std::vector<at::Tensor> taken;
  for (const at::Tensor& column : stored) {
    const at::Tensor bits = column.view(indexable(column.scalar_type()));
    const at::Tensor rows =
        span() == 1 ? bits.index_select(0, starts)
                    : bits.take(starts.unsqueeze(1) + at::arange(span(), starts.options()));
    taken.push_back(rows.view(column.scalar_type()));
  }
  return convert(std::move(taken));
}

std::shared_ptr<Dataset> load_dataset(const DataSpec& spec, TargetKind target, uint64_t seed,
                                      int ranks) {
  switch (spec.format) {
    case DataSpec::Format::csv:
      return sources::load_csv(spec, target);
    case DataSpec::Format::text:
      return sources::load_text(spec);
    case DataSpec::Format::arrays:
      return sources::load_arrays(spec, target);
    case DataSpec::Format::tokens:
      return sources::load_tokens(spec);
    default:
      return sources::draw_random(spec.rows.value_or(spec.batch * ranks), spec, target, seed);
  }
}

}  // namespace stepgraph
