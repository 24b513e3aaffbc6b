#include "stepgraph/kernels/optimizer.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "stepgraph/kernels/kernel.h"

namespace stepgraph {
namespace {

constexpr int64_t block_elements = 4 * device::block_threads;

KernelSource named(const std::string& name) {
  return {"#include \"optimizer.cuh\"", "stepgraph::device::" + name};
}

std::string_view type_of(Element element) {
  constexpr std::array names{"float", "double", "stepgraph::device::BFloat16",
                             "stepgraph::device::Half"};
  return names.at(static_cast<size_t>(element));
}

KernelSource advance_kernel(int capacity) {
  return named(fmt::format("advance<{}>", capacity));
}

KernelSource update_kernel(Element element, int moments, int capacity) {
  return named(fmt::format("update<{}, {}, {}>", type_of(element), moments, capacity));
}

KernelSource rows_kernel(int moments, bool marked, int capacity) {
  return named(fmt::format("update_rows<{}, {}, {}>", moments, marked, capacity));
}

KernelSource tensor_kernel(std::string_view name, Element element, int capacity) {
  return named(fmt::format("{}<{}, {}>", name, type_of(element), capacity));
}

int blocks_for(int64_t count, int64_t rounds) {
  const int64_t each = rounds * block_elements;
  return static_cast<int>(std::max<int64_t>(1, (count + each - 1) / each));
}

// A small model needs one quad a thread to fill the GPU. A large one does better with fewer blocks.
template <typename Item>
std::vector<Portion<Item>> spread(const std::vector<Item>& items) {
  constexpr int64_t enough_blocks = 4096;
  int64_t total = 0;
  for (const Item& item : items) total += item.count;
  const int64_t rounds = std::clamp<int64_t>(total / (enough_blocks * block_elements), 1, 4);
  std::vector<Portion<Item>> shares;
  shares.reserve(items.size());
  for (const Item& item : items) shares.push_back({item, blocks_for(item.count, rounds)});
  return shares;
}

}  // namespace

void launch_advance(const std::vector<device::AdvanceItem>& items, int moments, const float* skip,
                    cudaStream_t stream) {
  std::vector<Portion<device::AdvanceItem>> shares;
  shares.reserve(items.size());
  for (const auto& item : items) shares.push_back({item});
  launch_table(advance_kernel, shares, stream, moments, skip);
}

void launch_update(const std::vector<device::UpdateItem>& items, Element element, int moments,
                   const double* factor, const device::Gates* gates, cudaStream_t stream) {
  launch_table([&](int capacity) { return update_kernel(element, moments, capacity); },
               spread(items), stream, factor, gates);
}

void launch_update_rows(const std::vector<device::RowsItem>& items, int moments, bool marked,
                        cudaStream_t stream) {
  std::vector<Portion<device::RowsItem>> shares;
  shares.reserve(items.size());
  for (const auto& item : items)
    shares.push_back({item, blocks_for(item.count, device::row_quads_each(marked))});
  launch_table([&](int capacity) { return rows_kernel(moments, marked, capacity); }, shares,
               stream);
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

std::vector<KernelSource> optimizer_kernels(int capacity) {
  std::vector<KernelSource> kernels{advance_kernel(capacity), named("finish_norm")};
  for (const Element element : {Element::f32, Element::f64, Element::bf16, Element::f16}) {
    kernels.push_back(tensor_kernel("sum_squares", element, capacity));
    kernels.push_back(tensor_kernel("scale", element, capacity));
    for (int moments = device::plain_sgd; moments <= device::amsgrad; ++moments) {
      kernels.push_back(update_kernel(element, moments, capacity));
      if (element != Element::f32) continue;
      for (const bool marked : {false, true})
        kernels.push_back(rows_kernel(moments, marked, capacity));
    }
  }
  return kernels;
}

}  // namespace stepgraph
