#include "stepgraph/tests/graphs/ops/random_program.h"

#include <random>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>

#include "stepgraph/tests/graphs/ops/edge_values.h"
#include "stepgraph/tests/graphs/ops/random_calls.h"

namespace stepgraph::test {
namespace {

using at::Tensor;

constexpr uint64_t first_seed_with_rarer_calls = 360;

const Call* any_of(std::span<const Call> table, std::mt19937_64& random) {
  return &table[random() % table.size()];
}

template <typename Items>
auto one_of(const Items& items, std::mt19937_64& random) {
  return items[random() % items.size()];
}

// The same values, aligned or not, transposed, or with gaps that hold NaN.
Tensor laid_out(const Tensor& values, std::mt19937_64& random) {
  const int64_t rows = values.size(0);
  const int64_t columns = values.size(1);
  const auto blank = [&](at::IntArrayRef sizes) { return values.new_full(sizes, NAN); };
  const std::array layouts{
      blank({rows, columns}),
      blank({rows, columns}),
      blank({rows * columns + 1}).slice(0, 1).view({rows, columns}),
      blank({columns, rows}).t(),
      blank({rows, columns + 8}).slice(1, 0, columns),
      blank({rows, 2 * columns}).slice(1, 0, 2 * columns, 2),
  };
  return one_of(layouts, random).copy_(values);
}

}  // namespace

Tensor RandomProgram::leaf_values(int64_t rows, int64_t columns,
                                  const at::Generator& generator) const {
  if (is_at_thresholds()) return at_thresholds(rows, columns, types_.back(), generator);
  if (!has_large_means() || !leaves_.empty()) return at::randn({rows, columns}, generator);
  return with_large_means(rows, columns, types_.back() == at::kHalf ? 100 : 1e5, generator);
}

RandomProgram::RandomProgram(uint64_t seed, c10::Device device, int64_t most_elements)
    : seed_(seed) {
  constexpr std::array<int64_t, 16> sizes{0,  1,   2,   3,   7,   8,    24,   33,
                                          64, 100, 257, 384, 771, 1024, 4099, 20011};
  std::mt19937_64 random(seed);
  constexpr std::array<int64_t, 10> widths{3, 10, 16, 24, 33, 64, 100, 250, 256, 520};
  const auto size = [&] {
    return has_layers() ? one_of(widths, random)
                        : std::max<int64_t>(one_of(sizes, random), has_lookups() ? 1 : 0);
  };
  int64_t rows = size();
  int64_t columns = size();
  while (rows * columns > most_elements) columns = size();
  if (has_pieces()) {
    columns = 48 * one_of(std::array{1, 2, 4, 5, 32}, random);
    rows = 2 * std::min<int64_t>(one_of(std::array{1, 5, 64, 999}, random),
                                 most_elements / columns / 2);
  }
  types_ = one_of(std::array<std::vector<at::ScalarType>, 6>{{{at::kFloat},
                                                              {at::kFloat},
                                                              {at::kFloat, at::kDouble},
                                                              {at::kFloat, at::kBFloat16},
                                                              {at::kFloat, at::kHalf},
                                                              {at::kBFloat16}}},
                  random);
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  const bool special = random() % (seed < first_with_large_means ? 6 : 3) == 0;
  for (const int64_t height : {rows, rows, rows, int64_t{1}, int64_t{1}}) {
    const Tensor values = leaf_values(height, columns, generator);
    if (special && values.numel() > 0 && leaves_.size() < 2) {
      values.view(-1)[static_cast<int64_t>(random() % values.numel())] =
          one_of(std::array{NAN, INFINITY, -INFINITY}, random);
    }
    leaves_.push_back(laid_out(values.to(device, one_of(types_, random)), random));
  }
  labels_ = at::randint(std::max<int64_t>(columns, 1), {rows}, generator, at::kLong);
  labels_ = labels_.masked_fill(at::rand({rows}, generator) < 0.2, ignored_label).to(device);
  weights_ = at::randn({rows, columns}, generator).to(device, at::kBFloat16);
  calls_.resize(2 + random() % 6);
  if (has_layers()) {
    int64_t hidden = size();
    while (hidden * std::max(rows, columns) > most_elements) hidden = size();
    const Tensor weight =
        at::randn({hidden, columns}, generator) / std::sqrt(std::max(hidden, columns));
    leaves_.push_back(laid_out(weight.to(device, one_of(types_, random)), random));
    calls_.resize(1 + random() % 3);
  }
  if (has_large_means()) calls_.resize(1);
  const CallTables tables = call_tables();
  for (const Call*& call : calls_) {
    if (is_at_thresholds()) {
      call = any_of(tables.thresholds, random);
    } else if (has_large_means()) {
      call = any_of(tables.statistics, random);
    } else if (has_lookups() && random() % 3 > 0) {
      call = any_of(tables.lookups, random);
    } else if (has_pieces() && random() % 4 > 0) {
      call = any_of(tables.pieces, random);
    } else if (has_layers()) {
      call = any_of(tables.layers, random);
    } else {
      const bool is_rarer = seed >= first_seed_with_rarer_calls && random() % 2 == 0;
      call = is_rarer ? any_of(tables.rarer, random) : any_of(tables.usual, random);
    }
  }
}

std::vector<Tensor> RandomProgram::run(bool exact) const {
  std::mt19937_64 random(seed_ + 1);
  std::vector<Tensor> leaves = leaves_;
  for (Tensor& leaf : leaves)
    leaf = (exact ? leaf.to(at::kDouble) : leaf).detach().requires_grad_();
  std::vector<Tensor> values(leaves.begin(), leaves.begin() + 3);
  for (const Call* call : calls_) {
    Tensor a = random() % 4 == 0 ? one_of(values, random) : values.back();
    Tensor b = one_of(values, random);
    if (has_large_means()) std::tie(a, b) = std::pair(leaves[0], leaves[1]);
    const at::ScalarType type = one_of(types_, random);
    values.push_back(
        call->make({a, b, b.to(a.dtype()), leaves[3][0].to(a.dtype()), leaves[4][0].to(a.dtype()),
                    labels_, exact ? at::kDouble : type, leaves.back().to(a.dtype())}));
  }
  std::vector<Tensor> results{values.back().detach(), one_of(values, random).detach()};
  for (const Tensor& gradient :
       torch::autograd::grad({values.back()}, leaves, {weights_.to(values.back().dtype())}, false,
                             false, /*allow_unused=*/true)) {
    if (gradient.defined()) results.push_back(gradient);
  }
  return results;
}

double RandomProgram::epsilon() const {
  if (types_.back() == at::kBFloat16) return 0x1p-8;
  return types_.back() == at::kHalf || uses_tf32() ? 0x1p-11 : 0x1p-24;
}

std::string RandomProgram::describe() const {
  std::string text = fmt::format("seed {}, {} x {}:", seed_, weights_.size(0), weights_.size(1));
  for (const Call* call : calls_) text += fmt::format(" {}", call->name);
  return text;
}

}  // namespace stepgraph::test
