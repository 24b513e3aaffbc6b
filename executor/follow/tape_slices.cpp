// The few calls of a tape that one value depends on, which can run ahead of the rest.
#include <map>
#include <ranges>
#include <set>

#include "stepgraph/executor/follow/tape.h"

namespace stepgraph {

std::span<const Trace::Operand> Tape::operands_at(const Mark& at) const {
  const KnownCall& call = *entries_[at.entries].call;
  return std::span(operands_).subspan(at.operands, call.operands.size() + call.fresh.size());
}

// The last one first.
std::optional<std::vector<Tape::Mark>> Tape::calls_behind(int64_t wanted, Mark at,
                                                          size_t most_calls) const {
  constexpr int64_t most_bytes = int64_t{16} << 20;
  std::set<int64_t> needed;
  const auto need = [&](int64_t value) {
    if (value >= 0 && values_[value].written) needed.insert(value);
  };
  need(wanted);
  std::vector<Mark> calls;
  int64_t bytes = 0;
  while (at.entries > 0 && !needed.empty()) {
    const KnownCall& call = *entries_[--at.entries].call;
    at.operands -= call.operands.size() + call.fresh.size();
    at.numbers -= call.numbers;
    const std::span<const Trace::Operand> own = operands_at(at);
    const auto taken = own.first(call.operands.size());
    bool is_needed = false;
    for (const Trace::Operand& made : own.subspan(taken.size()))
      is_needed = needed.erase(made.buffer) > 0 || is_needed;
    for (size_t i = 0; i < taken.size(); ++i)
      is_needed = is_needed || (call.operands[i].written && needed.contains(taken[i].buffer));
    if (!is_needed) continue;

    calls.push_back(at);
    for (size_t i = 0; i < taken.size(); ++i) {
      const KnownCall::Operand& shape = call.operands[i];
      if (shape.written && shape.bytes > 0 && values_[taken[i].buffer].held) return {};
      need(taken[i].buffer);
      bytes += shape.bytes;
    }
    if (call.generator || call.node.effect != Effect::none ||
        !call.facts->name.starts_with("aten::") || calls.size() > most_calls ||
        bytes > most_bytes) {
      return {};
    }
  }
  return calls;
}

std::optional<Tape::Slice> Tape::slice_for(int64_t value, const Mark& end,
                                           size_t most_calls) const {
  const std::optional<std::vector<Mark>> calls = calls_behind(value, end, most_calls);
  if (!calls) return std::nullopt;
  if (calls->empty()) return Slice{.first = end.entries};
  Tape few;
  few.settings_ = settings_;
  std::map<int64_t, int64_t> numbered{{-1, -1}};
  for (const Mark& at : *calls | std::views::reverse) {
    const Trace::Entry& entry = few.entries_.emplace_back(entries_[at.entries]);
    std::ranges::copy(std::span(numbers_).subspan(at.numbers, entry.call->numbers),
                      std::back_inserter(few.numbers_));
    for (const auto [used, offset] : operands_at(at)) {
      const auto [number, is_new] = numbered.try_emplace(used, few.values_.size());
      few.operands_.push_back({number->second, offset});
      if (is_new && !few.values_.emplace_back(values_[used]).held)
        few.values_.back().storage.reset();
    }
  }
  Slice slice{few.since({}), calls->back().entries};
  Trace& trace = slice.stretch.trace;
  const auto first_use =
      std::ranges::find(few.operands_, numbered.at(value), &Trace::Operand::buffer);
  trace.buffers[trace.operands[first_use - few.operands_.begin()].buffer].kept = true;
  return slice;
}

std::optional<Tape::Slice> Tape::slice_for(const c10::StorageImpl* storage,
                                           size_t most_calls) const {
  const auto found = value_of_.find(storage);
  if (found == value_of_.end() || values_[found->second].held) return std::nullopt;
  return slice_for(found->second, mark(), most_calls);
}

}  // namespace stepgraph
