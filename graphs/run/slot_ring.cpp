#include "stepgraph/graphs/run/slot_ring.h"

#include <atomic>
#include <cstring>
#include <mutex>

#include <ATen/ops/zeros.h>

#include "stepgraph/torch_compat/capture.h"

namespace stepgraph {
namespace {

using device::Direction;
using Word = unsigned long long;
constexpr size_t word_bytes = 8;

}  // namespace

// A slot holds, in this order: the inputs' addresses, the outputs', the state of each generator
// that draws, and the host values.
SlotRing::SlotRing(const Program& program, const Bindings& bindings, const Calls& calls, int slots)
    : program_(program),
      bindings_(bindings),
      random_words_(generator_words(bindings.generators.size(), bindings.device)) {
  const auto add = [&](void* fixed, int64_t bytes, int word, Direction direction) {
    if (bytes == 0) return;
    (direction == Direction::store ? stores_ : loads_)
        .push_back({static_cast<char*>(fixed), bytes, word, direction});
  };
  int word = 0;
  for (; word < static_cast<int>(bindings.inputs); ++word) {
    add(bindings.storages[word].mutable_data(), program.buffers[word].bytes, word, Direction::load);
  }
  for (const int i : bindings.written_inputs) {
    add(bindings.storages[i].mutable_data(), program.buffers[i].bytes, i, Direction::store);
  }
  for (const View& output : program.outputs) {
    add(calls.tensor(output).data_ptr(), output.bytes(), word++, Direction::store);
  }
  const auto add_words = [&](const at::Tensor& tensor) {
    add(tensor.data_ptr(), static_cast<int64_t>(tensor.nbytes()), word, Direction::load_words);
    word += static_cast<int>(tensor.nbytes() / word_bytes);
  };
  for (int64_t i = 0; i < std::ssize(program.draws); ++i) {
    if (program.draws[i] > 0) add_words(random_words_[i]);
  }
  for (const HostValue& value : bindings.host_values) add_words(value.tensor);

  if (loads_.empty() && !stores_.empty()) loads_.push_back({});  // fetches the slot for the stores

  constexpr int64_t progress_words = sizeof(device::RingProgress) / word_bytes;
  on_device_ = at::zeros({progress_words + 2 * word}, at::dtype(at::kLong).device(bindings.device));
  memory_ = make_pinned(word_bytes * (word + 1) * slots);
  std::memset(memory_.get(), 0, word_bytes * (word + 1) * slots);
  ring_ = {.words = static_cast<const Word*>(memory_.get()),
           .slot_words = word,
           .slots = slots,
           .current = static_cast<Word*>(on_device_.data_ptr()) + progress_words,
           .ahead = static_cast<Word*>(on_device_.data_ptr()) + progress_words + word,
           .progress = static_cast<device::RingProgress*>(on_device_.data_ptr())};
}

void SlotRing::launch_loads(cudaStream_t stream) const {
  launch_transfer(loads_, ring_, stream);
}

void SlotRing::launch_fetch_ahead(cudaStream_t stream) const {
  if (!loads_.empty()) stepgraph::launch_fetch_ahead(ring_, stream);
}

void SlotRing::launch_stores(cudaStream_t stream) const {
  device::Ring fetched = ring_;
  fetched.progress = nullptr;
  launch_transfer(stores_, fetched, stream);
}

unsigned long long* SlotRing::next_slot() const {
  return static_cast<Word*>(memory_.get()) + launches_ % ring_.slots * (ring_.slot_words + 1);
}

void SlotRing::advance() {
  const std::atomic_ref number(next_slot()[ring_.slot_words]);
  number.store(++launches_, std::memory_order_release);
}

void SlotRing::fill(const Addresses& inputs, const Addresses& outputs) {
  Word* word = next_slot();
  for (void* input : inputs) *word++ = reinterpret_cast<Word>(input);
  for (void* output : outputs) *word++ = reinterpret_cast<Word>(output);
  for (size_t i = 0; i < program_.draws.size(); ++i) {
    if (program_.draws[i] == 0) continue;
    at::Generator generator = bindings_.generators[i];
    const std::scoped_lock lock(generator.mutex());
    const uint64_t offset = generator.get_offset();
    *word++ = generator.current_seed();
    *word++ = offset;
    generator.set_offset(offset + program_.draws[i]);
  }
  for (const auto& [tensor, source] : bindings_.host_values) {
    std::memcpy(word, source, tensor.nbytes());
    word += tensor.nbytes() / word_bytes;
  }
}

}  // namespace stepgraph
