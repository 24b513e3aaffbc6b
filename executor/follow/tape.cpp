#include "stepgraph/executor/follow/tape.h"

#include <algorithm>
#include <limits>
#include <mutex>

#include "stepgraph/graphs/tensors/bridge.h"

namespace stepgraph {
namespace {

// Torch takes a null pointer for a tensor that was never allocated. No page is mapped here.
void* const no_memory_yet = reinterpret_cast<void*>(0x1000);

int64_t byte_offset(const at::Tensor& tensor) {
  return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}

}  // namespace

// Numbers a stretch's buffers in the order of their first uses. Of a storage from before, the
// stretch gets only the ranges that it uses, so that slices of a data set are like any batch.
class Tape::Closer {
 public:
  Closer(const Tape& tape, const Mark& mark)
      : tape_(tape), mark_(mark), uses_(tape.values_.size()) {}

  Stretch close() && {
    Trace& trace = made_.trace;
    trace.entries.assign(tape_.entries_.begin() + mark_.entries, tape_.entries_.end());
    trace.settings = tape_.settings_;
    made_.arguments.numbers.assign(tape_.numbers_.begin() + mark_.numbers, tape_.numbers_.end());
    for_each_operand([&](const Trace::Operand& operand, const KnownCall::Operand& shape) {
      if (is_external(operand.buffer)) cover(uses_[operand.buffer], operand.offset, shape);
    });
    trace.operands.reserve(tape_.operands_.size() - mark_.operands);
    for_each_operand([&](const Trace::Operand& operand, const KnownCall::Operand& shape) {
      trace.operands.push_back(renumbered(operand));
      if (shape.written) trace.buffers[trace.operands.back().buffer].written = true;
    });
    count_draws_from_the_first();
    return std::move(made_);
  }

 private:
  struct Range {
    int64_t start = 0;
    int64_t end = 0;
    int64_t buffer = -1;
  };
  // Apart from each other and in order. Most storages have one.
  using Ranges = c10::SmallVector<Range, 1>;

  bool is_external(int64_t value) const {
    return value >= 0 && (value < static_cast<int64_t>(mark_.values) || tape_.values_[value].held);
  }

  template <typename Visit>
  void for_each_operand(const Visit& visit) const {
    const Trace::Operand* operand = tape_.operands_.data() + mark_.operands;
    for (const Trace::Entry& entry : made_.trace.entries) {
      for (const KnownCall::Operand& shape : entry.call->operands) visit(*operand++, shape);
      for (size_t i = 0; i < entry.call->fresh.size(); ++i) visit(*operand++, KnownCall::Operand{});
    }
  }

  static void cover(Ranges& ranges, int64_t start, const KnownCall::Operand& shape) {
    Range range{start, start + shape.bytes};
    auto* first = std::ranges::lower_bound(ranges, range.start, {}, &Range::end);
    if (first != ranges.end() && first->start == range.start && first->end >= range.end) return;
    auto* last = first;
    for (; last != ranges.end() && last->start <= range.end; ++last)
      range = {std::min(range.start, last->start), std::max(range.end, last->end)};
    ranges.insert(ranges.erase(first, last), range);
  }

  Trace::Operand renumbered(const Trace::Operand& operand) {
    std::vector<Trace::Buffer>& buffers = made_.trace.buffers;
    if (operand.buffer < 0) {
      buffers.emplace_back();
      return {std::ssize(buffers) - 1, 0};
    }
    const Value& value = tape_.values_[operand.buffer];
    Ranges& ranges = uses_[operand.buffer];
    if (ranges.empty()) ranges.push_back({0, value.bytes});
    Range& range = ranges.size() == 1
                       ? ranges[0]
                       : *std::ranges::upper_bound(ranges, operand.offset, {}, &Range::end);
    if (range.buffer < 0) {
      range.buffer = std::ssize(buffers);
      c10::Storage storage(value.storage.lock());
      const bool external = is_external(operand.buffer);
      buffers.push_back({.bytes = range.end - range.start,
                         .external = external,
                         .kept = !external && storage,
                         .on_host = value.on_host});
      if (external)
        made_.arguments.externals.push_back({storage.unsafeGetStorageImpl(), range.start});
      if (external || storage) (external ? made_.held : made_.kept).push_back(std::move(storage));
    }
    return {range.buffer, operand.offset - range.start};
  }

  void count_draws_from_the_first() {
    for (RandomStart start : tape_.seeds_) {
      const auto draws = [&](const Trace::Entry& entry) {
        return entry.call->draws > 0 && entry.call->generator == start.generator;
      };
      int64_t first = std::numeric_limits<int64_t>::max();
      for (const Trace::Entry& entry : made_.trace.entries) {
        if (draws(entry)) first = std::min(first, entry.draw);
      }
      if (first == std::numeric_limits<int64_t>::max()) continue;
      for (Trace::Entry& entry : made_.trace.entries) {
        if (draws(entry)) entry.draw -= first;
      }
      start.offset = first;
      made_.arguments.random.push_back(std::move(start));
    }
  }

  const Tape& tape_;
  Mark mark_;
  std::vector<Ranges> uses_;  // by value
  Stretch made_;
};

std::optional<Tape::Constant> Tape::constant_of(const at::Tensor& tensor) const {
  const auto found = value_of_.find(tensor.storage().unsafeGetStorageImpl());
  if (found == value_of_.end()) return std::nullopt;
  std::optional<Constant> constant = values_[found->second].constant;
  if (constant) constant->hash = mixed(constant->hash, byte_offset(tensor));
  return constant;
}

bool Tape::admits(const at::Generator& generator) const {
  const auto found = std::ranges::find(seeds_, generator, &RandomStart::generator);
  return found == seeds_.end() || found->seed == generator.current_seed();
}

bool Tape::admits_default_type() const {
  return empty() || default_type_ == c10::get_default_dtype_as_scalartype();
}

bool Tape::writes(const c10::StorageImpl* storage) const {
  const auto found = value_of_.find(storage);
  return found != value_of_.end() && values_[found->second].written;
}

bool Tape::makes(const c10::StorageImpl* storage) const {
  const auto found = value_of_.find(storage);
  return found != value_of_.end() && !values_[found->second].held;
}

bool Tape::has_no_memory(const c10::StorageImpl& storage) {
  return storage.data() == no_memory_yet;
}

bool Tape::may_have(const c10::StorageImpl& storage) {
  return PointerWatch::may_watch(storage) || has_no_memory(storage);
}

void Tape::start() {
  settings_ = KernelSettings::current();
  default_type_ = c10::get_default_dtype_as_scalartype();
}

void Tape::watch(Value& value, c10::StorageImpl& storage) {
  if (watches_in_use_ == watches_.size()) watches_.emplace_back();
  value.watch = &watches_[watches_in_use_++];
  value.watch->start(storage);
}

int Tape::value_of(c10::StorageImpl& storage) {
  const auto [entry, is_new] = value_of_.emplace(&storage, static_cast<int>(values_.size()));
  const int id = entry->second;
  if (!is_new) return id;
  Value& value = values_.emplace_back();
  value.held = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage);
  value.storage = value.held.getWeakStorageImpl();
  watch(value, storage);
  return id;
}

c10::Storage Tape::add_fresh(int64_t bytes, c10::Device device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(bytes > 0 ? no_memory_yet : nullptr, device),
                       allocator_of(device), /*resizable=*/true);
  value_of_.emplace(storage.unsafeGetStorageImpl(), static_cast<int>(values_.size()));
  Value& value =
      values_.emplace_back(Value{.storage = storage.getWeakStorageImpl(), .bytes = bytes});
  watch(value, *storage.unsafeGetStorageImpl());
  return storage;
}

// The generator moves on at once, so the host always sees the state that it would in eager.
int64_t Tape::draw(const at::Generator& generator, int64_t count) {
  at::Generator handle = generator;
  const std::scoped_lock lock(handle.mutex());
  if (std::ranges::find(seeds_, generator, &RandomStart::generator) == seeds_.end())
    seeds_.push_back({generator, generator.current_seed()});
  const uint64_t offset = generator.get_offset();
  handle.set_offset(offset + count);
  return static_cast<int64_t>(offset);
}

void Tape::track_constants(const KnownCall& call, const std::vector<int64_t>& numbers) {
  const Trace::Operand* own = &operands_.back() + 1 - call.operands.size() - call.fresh.size();
  std::optional<Constant> made;
  if (!call.generator && call.node.effect == Effect::none)
    made = {reinterpret_cast<uint64_t>(&call), entries_.size() - 1};
  for (size_t i = 0; made && !call.facts->ignores_values && i < call.operands.size(); ++i) {
    if (own[i].buffer < 0) continue;
    const std::optional<Constant>& taken = values_[own[i].buffer].constant;
    made = taken ? std::optional(Constant{mixed(mixed(made->hash, taken->hash), own[i].offset),
                                          std::min(made->since, taken->since)})
                 : std::nullopt;
  }
  for (size_t i = 0; made && i < numbers.size(); ++i) made->hash = mixed(made->hash, numbers[i]);
  for (size_t i = 0; i < call.operands.size() + call.fresh.size(); ++i) {
    if (own[i].buffer < 0 || (i < call.operands.size() && !call.operands[i].written)) continue;
    if (made) made->hash = mixed(made->hash, i + 1);
    values_[own[i].buffer].constant = made;
    values_[own[i].buffer].written = true;
  }
}

c10::SmallVector<c10::Storage, 4> Tape::add(const KnownCall& call,
                                            c10::ArrayRef<const at::Tensor*> tensors,
                                            const std::vector<int64_t>& numbers,
                                            c10::Device device) {
  if (empty()) start();
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const at::Tensor& tensor = *tensors[i];
    const int id =
        call.operands[i].bytes > 0 ? value_of(*tensor.storage().unsafeGetStorageImpl()) : -1;
    if (id >= 0) values_[id].on_host = tensor.is_cpu() && device.is_cuda();
    operands_.push_back({id, byte_offset(tensor)});
  }
  c10::SmallVector<c10::Storage, 4> fresh;
  for (const auto [bytes, on_host] : call.fresh) {
    operands_.push_back({std::ssize(values_), 0});
    fresh.push_back(add_fresh(bytes, on_host ? c10::Device(at::kCPU) : device));
    values_.back().on_host = on_host;
  }
  entries_.push_back({&call, call.draws > 0 ? draw(*call.generator, call.draws) : 0});
  numbers_.insert(numbers_.end(), numbers.begin(), numbers.end());
  call.was_taped = true;
  if (!operands_.empty()) track_constants(call, numbers);
  return fresh;
}

std::vector<c10::Storage> Tape::add(const Trace& trace, const std::vector<Window>& externals,
                                    const std::vector<int64_t>& numbers, c10::Device device) {
  if (empty()) start();
  std::vector<Trace::Operand> places;
  places.reserve(trace.buffers.size());
  std::vector<c10::Storage> kept;
  auto window = externals.begin();
  for (const Trace::Buffer& buffer : trace.buffers) {
    if (buffer.external) {
      places.push_back({value_of(*window->storage), window->start});
      ++window;
    } else if (places.push_back({std::ssize(values_), 0}); buffer.kept) {
      kept.push_back(add_fresh(buffer.bytes, buffer.on_host ? c10::Device(at::kCPU) : device));
    } else {
      values_.emplace_back().bytes = buffer.bytes;
    }
    Value& value = values_[places.back().buffer];
    value.on_host = buffer.on_host;
    value.written = value.written || buffer.written || !buffer.external;
    if (buffer.written) value.constant.reset();
  }
  for (const auto [buffer, offset] : trace.operands)
    operands_.push_back({places[buffer].buffer, places[buffer].offset + offset});
  for (const auto [call, first] : trace.entries)
    entries_.push_back({call, call->draws > 0 ? draw(*call->generator, call->draws) : 0});
  numbers_.insert(numbers_.end(), numbers.begin(), numbers.end());
  return kept;
}

void Tape::move(c10::StorageImpl& from, const c10::Storage& to) {
  const int id = value_of_.at(&from);
  Value& value = values_[id];
  value.watch->stop();
  to.set_data_ptr_noswap(from.set_data_ptr({nullptr, from.device()}));
  to.set_nbytes(value.bytes);
  from.set_nbytes(0);
  value_of_.erase(&from);
  value_of_.emplace(to.unsafeGetStorageImpl(), id);
  value.storage = to.getWeakStorageImpl();
  value.watch->start(*to.unsafeGetStorageImpl());
}

Tape::Stretch Tape::since(const Mark& mark) const {
  return Closer(*this, mark).close();
}

Tape::Stretch Tape::take() {
  Stretch all = since({});
  for (const c10::Storage& storage : all.kept)
    values_[value_of_.at(storage.unsafeGetStorageImpl())].watch->stop();
  for (const Value& value : values_) {
    if (value.held) value.watch->stop();
  }
  entries_.clear();
  operands_.clear();
  numbers_.clear();
  values_.clear();
  value_of_.clear();
  seeds_.clear();
  watches_in_use_ = 0;
  return all;
}

}  // namespace stepgraph
