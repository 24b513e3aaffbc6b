// A value is a matrix that broadcasts to rows × columns.
#include <ATen/ATen.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "stepgraph/graphs/ops/loops.h"
#include "stepgraph/graphs/ops/products.h"
#include "stepgraph/graphs/tensors/bridge.h"
#include "stepgraph/support/numbers.h"

namespace stepgraph::loops {
namespace {

at::Tensor call_aten(std::string_view name, torch::jit::Stack stack) {
  const size_t dot = std::min(name.find('.'), name.size());
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + std::string(name.substr(0, dot))).c_str(),
      std::string(name.substr(std::min(dot + 1, name.size()))).c_str());
  op.schema().checkAndNormalizeInputs(stack);
  op.callBoxed(stack);
  return stack[0].toTensor();
}

class Interpreter {
 public:
  Interpreter(const Loop& loop, std::span<const at::Tensor> operands)
      : loop_(loop),
        operands_(operands),
        columns_(loop.columns > 0 ? loop.columns : loop.elements),
        rows_(loop.elements / columns_) {
    for (const Instruction& value : loop.values) values_.push_back(compute(value));
  }

  void perform(const Instruction& effect) const {
    if (effect.op == Op::hold) return;
    if (effect.op == Op::require) {
      TORCH_CHECK_INDEX(argument(effect, 0).all().item<bool>(),
                        "an index or a class label is out of bounds");
      return;
    }
    const at::Tensor& target = operands_[effect.view.buffer];
    if (effect.op == Op::store) {
      const auto [memory, shape] = distinct_part(effect.view);
      memory.copy_(
          whole(effect, 0).narrow(0, 0, shape[0]).narrow(1, 0, shape[1]).reshape(memory.sizes()));
    } else if (effect.op == Op::column_sum) {
      // Two rows keep the digits that a kernel's many short sums do.
      const at::Tensor total = whole(effect, 0).sum(0, false, at::kDouble);
      target.zero_()[0].copy_(total);
      if (target.size(0) > 1) target[1].copy_((total - target[0]).nan_to_num(0, 0, 0));
    } else if (effect.op == Op::atomic_max) {
      target.copy_(target.maximum(argument(effect, 0).max()));
    } else {
      const at::Tensor unwanted = whole(effect, 2).logical_not();
      target.scatter_add_(0, whole(effect, 0).masked_fill(unwanted, 0),
                          whole(effect, 1).masked_fill(unwanted, 0));
    }
  }

 private:
  const at::Tensor& argument(const Instruction& user, size_t place) const {
    return values_[user.arguments[place]];
  }
  at::Tensor whole(const Instruction& user, size_t place) const {
    return argument(user, place).expand({rows_, columns_});
  }

  // A view without its repeats along all rows or all columns, and its shape as a matrix.
  std::pair<at::Tensor, std::array<int64_t, 2>> distinct_part(const View& view) const {
    auto [rows, columns] = *split_at(view, columns_);
    for (View* part : {&rows, &columns}) {
      if (distinct_elements(*part) == 1) *part = contiguous_view(0, view.dtype, {1});
    }
    const std::array shape{rows.numel(), columns.numel()};
    std::ranges::copy(columns.sizes, std::back_inserter(rows.sizes));
    std::ranges::copy(columns.strides, std::back_inserter(rows.strides));
    return {operands_[view.buffer].as_strided(rows.sizes, rows.strides), shape};
  }

  at::Tensor draw(const Instruction& value) const {
    const auto number = [&](size_t place) { return argument(value, place).item<int64_t>(); };
    const int64_t seed = number(0);
    const int64_t counter = number(1);
    const int64_t limit = number(2);
    const int64_t threads = number(3);
    const int64_t run = number(4);
    const View& view = value.view;
    const at::Tensor places = at::arange(view.extent() / size_of(view.dtype), at::kLong)
                                  .as_strided(view.sizes, view.strides, view.offset)
                                  .contiguous();
    for (int64_t& place : std::span(places.data_ptr<int64_t>(), places.numel())) {
      const int64_t turn = place / run;
      at::Philox4_32 bits(seed, turn % threads, counter + turn / threads * ceil_div(run, 4));
      for (int64_t earlier = 0; earlier < place % run; ++earlier) bits();
      place = bits();
    }
    return places.lt(limit).view({rows_, columns_});
  }

  at::Tensor compute(const Instruction& value) const {
    const at::ScalarType wide = to_scalar_type(widened(value.type));
    switch (value.op) {
      case Op::constant:
        return at::full({1, 1}, value.number, at::kDouble).to(wide);
      case Op::column:
        return at::arange(columns_, at::kLong).unsqueeze(0);
      case Op::load: {
        const auto [memory, shape] = distinct_part(value.view);
        return memory.to(wide, false, /*copy=*/true, at::MemoryFormat::Contiguous).view(shape);
      }
      case Op::gather: {
        const at::Tensor& table = operands_[value.view.buffer];
        const at::Tensor index = whole(value, 0).reshape({-1, table.size(1)});
        return table.gather(0, index).reshape({rows_, columns_}).to(wide);
      }
      case Op::bernoulli:
        return draw(value);
      case Op::factor:
      case Op::windows:
        return operands_[value.view.buffer].to(wide);
      case Op::matmul:
      case Op::tf32_matmul:
        return multiply_by_aten(Product(loop_), argument(value, 0), argument(value, 1), operands_)
            .reshape({rows_, columns_});
      case Op::low_rank:
        return argument(value, 0).mm(argument(value, 1)).to(to_scalar_type(value.type)).to(wide);
      case Op::cast:
        return argument(value, 0).to(to_scalar_type(value.type)).to(wide);
      case Op::row_sum:
        return whole(value, 0).sum(1, true);
      case Op::row_max:
        return whole(value, 0).amax(1, true);
      case Op::pick: {
        const at::Tensor column = whole(value, 1).narrow(1, 0, 1);
        const at::Tensor inside = column.clamp(0, columns_ - 1);
        return whole(value, 0).gather(1, inside).masked_fill(column != inside, 0);
      }
      default:
        torch::jit::Stack stack;
        for (const int operand : value.arguments) stack.emplace_back(values_[operand]);
        return call_aten(info(value.op).aten, std::move(stack));
    }
  }

  const Loop& loop_;
  std::span<const at::Tensor> operands_;
  int64_t columns_;
  int64_t rows_;
  std::vector<at::Tensor> values_;
};

}  // namespace

void interpret(const Loop& loop, std::span<const at::Tensor> operands) {
  const Interpreter interpreter(loop, operands);
  for (const Instruction& effect : loop.effects) interpreter.perform(effect);
}

}  // namespace stepgraph::loops
