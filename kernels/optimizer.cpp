#include "stepgraph/kernels/optimizer.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "stepgraph/kernels/kernel.h"
#include "stepgraph/support/mapped.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph {
namespace {

constexpr int64_t block_elements = 4 * device::block_threads;

KernelSource named(const std::string& name) {
  return {"#include \"optimizer.cuh\"", "stepgraph::device::" + name};
}

KernelSource with_rule(const RuleSource& rule, const std::string& name) {
  KernelSource source = named(name);
  source.text += fmt::format(R"(
using namespace stepgraph::device;
struct Rule {{
  static constexpr int kept = {};
  template <typename T>
  static __device__ void advance(const T* settings, T count, T* c) {{
{}  }}
  template <typename T>
  static __device__ void update(const T* c, T gradient, T* weight, T* moments) {{
{}  }}
}};
)",
                             rule.kept, rule.advance, rule.update);
  return source;
}

std::string_view type_of(Element element) {
  constexpr std::array names{"float", "double", "stepgraph::device::BFloat16",
                             "stepgraph::device::Half"};
  return names.at(static_cast<size_t>(element));
}

KernelSource advance_kernel(const RuleSource& rule, int capacity) {
  return with_rule(rule, fmt::format("advance<Rule, {}>", capacity));
}

KernelSource update_kernel(Element element, const RuleSource& rule, int capacity) {
  return with_rule(rule, fmt::format("update<{}, Rule, {}>", type_of(element), capacity));
}

KernelSource rows_kernel(const RuleSource& rule, device::RowWork work, int capacity) {
  return with_rule(rule, fmt::format("update_rows<Rule, stepgraph::device::RowWork({}), {}>",
                                     static_cast<int>(work), capacity));
}

KernelSource tensor_kernel(std::string_view name, Element element, int capacity) {
  return named(fmt::format("{}<{}, {}>", name, type_of(element), capacity));
}

int blocks_for(int64_t count, int64_t rounds) {
  return static_cast<int>(std::max<int64_t>(1, ceil_div(count, rounds * block_elements)));
}

// A small model needs one quad a thread to fill the GPU. A large one does better with fewer blocks.
template <typename Item>
std::vector<Portion<Item>> spread(const std::vector<Item>& items) {
  constexpr int64_t enough_blocks = 4096;
  int64_t total = 0;
  for (const Item& item : items) total += item.count;
  const int64_t rounds = std::clamp<int64_t>(total / (enough_blocks * block_elements), 1, 4);
  return mapped(
      items, [&](const Item& item) { return Portion<Item>{item, blocks_for(item.count, rounds)}; });
}

}  // namespace

void launch_advance(const std::vector<device::AdvanceItem>& items, const RuleSource& rule,
                    const float* skip, cudaStream_t stream) {
  const auto shares =
      mapped(items, [](const auto& item) { return Portion<device::AdvanceItem>{item}; });
  launch_table([&](int capacity) { return advance_kernel(rule, capacity); }, shares, stream, skip);
}

void launch_update(const std::vector<device::UpdateItem>& items, Element element,
                   const RuleSource& rule, const double* factor, const device::Gates* gates,
                   cudaStream_t stream) {
  launch_table([&](int capacity) { return update_kernel(element, rule, capacity); }, spread(items),
               stream, factor, gates);
}

// Few rows are marked. Blocks that work in the background end soon, so that others get their room.
void launch_update_rows(std::vector<device::RowsItem> items, const RuleSource& rule,
                        device::RowWork work, cudaStream_t stream) {
  const int64_t elements = (work == device::RowWork::update_unmarked ? 2 : 8) * block_elements;
  std::vector<Portion<device::RowsItem>> shares;
  shares.reserve(items.size());
  for (device::RowsItem& item : items) {
    item.block_rows =
        static_cast<int>(std::clamp<int64_t>(elements / item.columns, 1, device::block_threads));
    shares.push_back(
        {item, static_cast<int>(ceil_div(item.count / item.columns, item.block_rows))});
  }
  launch_table([&](int capacity) { return rows_kernel(rule, work, capacity); }, shares, stream);
}

int partial_sums(int64_t count) {
  return blocks_for(count, device::squares_each_block / block_elements);
}

void launch_sum_squares(const std::vector<device::TensorItem>& items, Element element,
                        cudaStream_t stream) {
  std::vector<Portion<device::TensorItem>> shares;
  shares.reserve(items.size());
  for (const auto& item : items) shares.push_back({item, partial_sums(item.count)});
  launch_table([&](int capacity) { return tensor_kernel("sum_squares", element, capacity); },
               shares, stream);
}

void launch_finish_norm(const double* sums, int64_t count, const double* limit, float* norm,
                        double* factor, cudaStream_t stream) {
  Kernel::load(named("finish_norm"))
      .launch({.early = true}, stream, sums, count, limit, norm, factor);
}

void launch_scale(const std::vector<device::TensorItem>& items, Element element,
                  const double* factor, cudaStream_t stream) {
  launch_table([&](int capacity) { return tensor_kernel("scale", element, capacity); },
               spread(items), stream, factor);
}

std::vector<KernelSource> optimizer_kernels(const RuleSource& rule, int capacity) {
  std::vector<KernelSource> kernels{advance_kernel(rule, capacity), named("finish_norm"),
                                    rows_kernel({}, device::RowWork::zero_marked, capacity),
                                    rows_kernel(rule, device::RowWork::update_unmarked, capacity),
                                    rows_kernel(rule, device::RowWork::update_marked, capacity)};
  for (const Element element : {Element::f32, Element::f64, Element::bf16, Element::f16}) {
    kernels.push_back(tensor_kernel("sum_squares", element, capacity));
    kernels.push_back(tensor_kernel("scale", element, capacity));
    kernels.push_back(update_kernel(element, rule, capacity));
  }
  return kernels;
}

}  // namespace stepgraph
