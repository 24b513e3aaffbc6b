#include "stepgraph/executor/follow/unguarded_writes.h"

#include <algorithm>

#include "stepgraph/executor/compiler/variant.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

struct BufferUse {
  const KnownCall* writer = nullptr;  // the last one that no gate stands before
  bool is_filled = false;
  bool has_travelled = false;
  bool keeps_old_values = false;  // it was not just filled before that
  int64_t bucket = -1;            // that it was copied from
};

// These are how DistributedDataParallel fills its buckets.
bool fills(const KnownCall& call) {
  const std::string& name = call.facts->name;
  return name == "aten::mul.out" || name == "aten::copy_" || name == "aten::zero_";
}

}  // namespace

std::string_view first_unguarded_write(const Trace& trace) {
  std::vector<BufferUse> uses(trace.buffers.size());
  const Trace::Operand* operands = trace.operands.data();
  for (const auto& [call, draw] : trace.entries) {
    for (size_t i = 0; i < call->operands.size(); ++i) {
      const Trace::Buffer& buffer = trace.buffers[operands[i].buffer];
      BufferUse& use = uses[operands[i].buffer];
      const bool writes = call->operands[i].written;
      if (writes && buffer.external && !is_guarded(call->node)) use.writer = call;
      if (!writes && call->node.op == own_calls::Update::op) {
        use.writer = nullptr;
        if (use.bucket >= 0) uses[use.bucket].writer = nullptr;
      }
      if (call->facts->is_collective) {
        use.keeps_old_values = use.keeps_old_values || !use.is_filled;
        use.has_travelled = true;
      } else if (!use.has_travelled) {
        (writes && fills(*call) ? use.is_filled : use.keeps_old_values) = true;
      } else if (i == 1 && call->facts->name == "aten::copy_" && !use.keeps_old_values) {
        uses[operands[0].buffer].bucket = operands[1].buffer;
      }
    }
    operands += call->operands.size() + call->fresh.size();
  }
  const auto found = std::ranges::find_if(uses, &BufferUse::writer);
  return found == uses.end() ? std::string_view() : found->writer->facts->name;
}

}  // namespace stepgraph
