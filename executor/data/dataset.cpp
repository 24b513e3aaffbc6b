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

}  // namespace

std::vector<at::Tensor> Dataset::stored(Split split) const {
  std::vector<at::Tensor> joined;
  for (const Column& column : columns(split)) {
    joined.push_back(column.size() == 1 ? column[0] : at::cat(column));
  }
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
