// `stepgraph::update_rows_` and `stepgraph::zero_rows_`, which the pass "table-updates" makes of an
// update.
#include <ATen/ATen.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "stepgraph/executor/optim/operators.h"
#include "stepgraph/graphs/lower/update_rule.h"

namespace stepgraph::operators {
namespace {

// `state` is the table and then its moments.
void update_rows_on_cpu(const std::vector<at::Tensor>& state, const at::Tensor& gradient,
                        const at::Tensor& coefficients, const at::Tensor& marks, bool marked,
                        std::string_view rule) {
  const at::Tensor is_marked = marks.flatten().ne(0);
  const at::Tensor rows = (marked ? is_marked : is_marked.logical_not()).nonzero().flatten();
  std::vector<at::Tensor> taken(state.size());
  for (size_t i = 0; i < state.size(); ++i) taken[i] = state[i].index_select(0, rows);
  update(taken[0], marked ? gradient.index_select(0, rows) : at::zeros_like(taken[0]),
         at::TensorList(taken).slice(1), coefficients, {}, {}, rule);
  for (size_t i = 0; i < state.size(); ++i) state[i].index_copy_(0, rows, taken[i]);
}

void run_update_rows(at::TensorList tables, at::TensorList gradients, at::TensorList moments,
                     const at::Tensor& coefficients, at::IntArrayRef rows, at::TensorList marks,
                     std::string_view rule, double /*share of the rows, for estimates*/) {
  const c10::DeviceGuard guard(coefficients.device());
  const bool marked = !gradients.empty();
  const size_t each = moments.size() / tables.size();
  std::vector<device::RowsItem> items;
  for (size_t i = 0; i < tables.size(); ++i) {
    const at::Tensor own = coefficients[rows[i]];
    if (!coefficients.is_cuda()) {
      std::vector<at::Tensor> state{tables[i]};
      for (size_t m = 0; m < each; ++m) state.push_back(moments[i * each + m].view_as(tables[i]));
      update_rows_on_cpu(state, marked ? gradients[i] : at::Tensor(), own, marks[i], marked, rule);
      continue;
    }
    device::RowsItem& item = items.emplace_back(device::RowsItem{
        .weights = tables[i].data_ptr<float>(),
        .gradients = marked ? gradients[i].data_ptr<float>() : nullptr,
        .count = tables[i].numel(),
        .coefficients = static_cast<const device::Coefficients<double>*>(own.data_ptr()),
        .marks = marks[i].data_ptr<float>(),
        .columns = static_cast<int>(tables[i].size(1))});
    for (size_t m = 0; m < each; ++m) item.moments[m] = moments[i * each + m].data_ptr<float>();
  }
  if (items.empty()) return;
  launch_update_rows(items, UpdateRule::named(rule).cuda(),
                     marked ? device::RowWork::update_marked : device::RowWork::update_unmarked,
                     c10::cuda::getCurrentCUDAStream());
}

void run_zero_rows(at::TensorList gradients, at::TensorList marks, double /*share*/) {
  const c10::DeviceGuard guard(gradients[0].device());
  std::vector<device::RowsItem> items;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].is_cuda()) {
      gradients[i].masked_fill_(marks[i].ne(0), 0);
      continue;
    }
    items.push_back({.gradients = gradients[i].data_ptr<float>(),
                     .count = gradients[i].numel(),
                     .marks = marks[i].data_ptr<float>(),
                     .columns = static_cast<int>(gradients[i].size(1))});
  }
  if (items.empty()) return;
  launch_update_rows(items, {}, device::RowWork::zero_marked, c10::cuda::getCurrentCUDAStream());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stepgraph, library) {
  library.def(
      "update_rows_(Tensor(a!)[] tables, Tensor[] gradients, Tensor(b!)[] moments, "
      "Tensor coefficients, int[] rows, Tensor[] marks, str rule, float share) -> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &run_update_rows));
  library.def("zero_rows_(Tensor(a!)[] gradients, Tensor[] marks, float share) -> ()",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &run_zero_rows));
}

}  // namespace stepgraph::operators
