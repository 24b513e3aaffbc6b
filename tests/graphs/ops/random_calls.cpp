#include "stepgraph/tests/graphs/ops/random_calls.h"

#include <array>
#include <functional>
#include <numeric>

#include <ATen/ATen.h>

namespace stepgraph::test {
namespace {

using at::Tensor;

using X = const Operands&;

Tensor class_loss(X x, at::Reduction::Reduction reduction) {
  if (x.a.numel() == 0) return x.a;
  const Tensor loss = at::cross_entropy_loss(x.a, x.labels, {}, reduction, ignored_label);
  return x.b + loss.view({-1, 1}) / (reduction == at::Reduction::Sum ? x.rows() : 1);
}

Tensor batch_norm(X x) {
  if (x.rows() < 8 || x.columns() == 0) return x.a;
  const Tensor wide = x.a.to(at::promote_types(x.a.scalar_type(), at::kFloat));
  // ATen's backward kernel for the CPU ignores the weight's stride.
  const Tensor weight = (wide.is_cpu() ? x.scale.contiguous() : x.scale).to(wide.dtype());
  return at::batch_norm(wide, weight, x.shift.to(wide.dtype()), {}, {}, true, 0.1, 1e-2, true);
}

Tensor matmuls(X x) {
  if (!x.can_multiply() || x.a.numel() == 0) return x.a;
  const Tensor square = at::mm(x.a.t(), x.c / x.rows());
  return at::addmm(x.shift, x.c / std::sqrt(x.columns()), square).relu();
}

// ATen's own backward kernel fails on an empty table.
Tensor lookup(X x) {
  return x.a.numel() == 0 ? x.a : at::embedding(x.a, x.labels.abs() % x.rows());
}

Tensor rotation(X x) {
  const int64_t cut = x.columns() / 3;
  return at::cat({x.a.slice(1, cut), x.c.slice(1, 0, cut).neg()}, 1);
}

Tensor partial_write(X x) {
  Tensor result = x.a.clone();
  result.slice(1, 0, x.columns(), 2).mul_(3);
  return result;
}

// Less than 0 cuts off.
Tensor shifted(X x) {
  return x.a.numel() == 0 ? x.a : at::constant_pad_nd(x.a, {1, -1, 0, 1}, 0.5).slice(0, 1);
}

Tensor chosen(X x) {
  if (x.a.numel() == 0) return x.a;
  return x.b + x.a.log_softmax(1).gather(1, (x.labels.abs() % x.columns()).unsqueeze(1)) / 8;
}

Tensor statistics(X x) {
  if (x.columns() < 3 || x.rows() == 0) return x.a;
  return (x.a - x.c.logsumexp(1, true)) / (x.a.var(1, true, true) + 1).sqrt();
}

Tensor resampled(X x) {
  if (x.a.numel() == 0) return x.a;
  const Tensor large =
      at::upsample_nearest2d(x.a.unsqueeze(0).unsqueeze(0), {2 * x.rows(), 2 * x.columns()});
  return at::avg_pool2d(large * x.c.tanh().repeat({2, 2}), 2)[0][0];
}

// Each row is a pixel, so that a matrix by rows has its channels last.
Tensor group_norm(X x) {
  if (x.rows() < 8 || x.columns() == 0) return x.a;
  const int64_t samples = x.rows() % 2 == 0 ? 2 : 1;
  const auto wide = [&](const Tensor& tensor) {
    return tensor.to(at::promote_types(x.a.scalar_type(), at::kFloat)).contiguous();
  };
  const Tensor images = wide(x.a.reshape({samples, -1, x.columns()}).transpose(1, 2));
  const Tensor normed =
      at::group_norm(images, std::gcd(x.columns(), 12), wide(x.scale), wide(x.shift), 1e-2);
  return normed.transpose(1, 2).reshape(x.a.sizes());
}

const auto calls = std::to_array<Call>({
    {"add", [](X x) { return at::add(x.a, x.b, 0.5); }},
    {"sub", [](X x) { return 1 - (x.a - x.shift); }},
    {"mul", [](X x) { return x.a * x.b.tanh(); }},
    {"div", [](X x) { return x.a / (x.b.pow(2) + 1); }},
    {"cast", [](X x) { return x.a.to(x.type); }},
    {"relu", [](X x) { return (x.a * x.scale).relu_(); }},
    {"leaky_relu", [](X x) { return at::leaky_relu(x.a, 0.25); }},
    {"hardtanh", [](X x) { return at::hardtanh(x.a * 0.3); }},
    {"gelu", [](X x) { return at::gelu(x.a) - at::gelu(x.b, "tanh"); }},
    {"gates", [](X x) { return at::silu(x.a) * x.b.sigmoid(); }},
    {"logs", [](X x) { return (x.a.sin().exp() + x.b.cos().abs().log1p()).rsqrt(); }},
    {"where", [](X x) { return at::where(x.labels.unsqueeze(1) > 1, x.a, x.b); }},
    {"masked_fill", [](X x) { return x.a.masked_fill(x.labels.unsqueeze(1).eq(0), 2); }},
    {"addcmul", [](X x) { return x.a.clone().addcmul_(x.b.erf(), x.scale, -0.5); }},
    {"transpose", [](X x) { return (x.a.t().contiguous() * 2).t() + x.b; }},
    {"reshape", [](X x) { return x.a.t().reshape(x.a.sizes()) + x.shift; }},
    {"rotation", rotation},
    {"stack",
     [](X x) { return at::stack({x.a, x.c}, 1).select(1, 1) - at::stack({x.a, x.c}).mean(0); }},
    {"part", partial_write},
    {"row_mean", [](X x) { return x.b * (x.a.pow(2).mean(1, true) + 1).rsqrt(); }},
    {"column_mean", [](X x) { return x.b - x.a.mean(0); }},
    {"sum", [](X x) { return x.b + (x.a / std::max<int64_t>(x.a.numel(), 1)).sum(); }},
    {"softmax", [](X x) { return x.a.softmax(1) + x.b.log_softmax(1) / 8; }},
    {"softmax_down", [](X x) { return x.a.softmax(0); }},
    {"layer_norm",
     [](X x) { return at::layer_norm(x.a + x.c, {x.columns()}, x.scale, x.shift, 1e-2); }},
    {"rms_norm", [](X x) { return at::rms_norm(x.a, {x.columns()}, x.scale, 1e-2); }},
    {"batch_norm", batch_norm},
    {"mean_class_loss", [](X x) { return class_loss(x, at::Reduction::Mean); }},
    {"sum_class_loss", [](X x) { return class_loss(x, at::Reduction::Sum); }},
    {"each_class_loss", [](X x) { return class_loss(x, at::Reduction::None); }},
    {"squared_error", [](X x) { return x.b + at::mse_loss(x.a.tanh(), x.c.tanh()); }},
    {"binary_loss",
     [](X x) { return x.b + at::binary_cross_entropy_with_logits(x.a, x.c.detach().sigmoid()); }},
    {"embedding", lookup},
    {"matmuls", matmuls},
    {"thin_matmul",
     [](X x) { return x.b + at::mm(x.a, x.scale.unsqueeze(1) / std::sqrt(x.columns() + 1)); }},
});

// For later seeds alone, so that adding one leaves the programs of the others as they are.
const auto rarer_calls = std::to_array<Call>({
    {"smooth_units",
     [](X x) { return at::softplus(x.a, 2) + at::mish(x.b) + at::log_sigmoid(x.c); }},
    {"glu", [](X x) { return at::glu(at::cat({x.a, x.c}, 1), 1); }},
    {"huber",
     [](X x) { return x.b + at::huber_loss(x.a.tanh(), x.c.tanh(), at::Reduction::Mean, 0.5); }},
    {"normalize", [](X x) { return x.a / (at::linalg_vector_norm(x.a, 2, 1, true) + 1); }},
    {"statistics", statistics},
    {"group_norm", group_norm},
    {"shifted", shifted},
    {"chosen", chosen},
    {"resampled", resampled},
});

// Out to the hidden width, and back.
Tensor there_and_back(X x, const std::function<Tensor(const Tensor&)>& between) {
  return at::addmm(x.shift, between(at::linear(x.a, x.weight)), x.weight);
}

Tensor batched(X x) {
  const Tensor parts = x.a.reshape({x.rows() % 4 == 0 ? 4 : 1, -1, x.columns()});
  const Tensor pairs = at::bmm(parts, x.c.reshape(parts.sizes()).mT()) / x.columns();
  return (at::bmm(pairs.tanh(), parts) / std::sqrt(parts.size(1))).view(x.a.sizes()) + x.b;
}

const auto layer_calls = std::to_array<Call>({
    {"tanh_layers", [](X x) { return there_and_back(x, &Tensor::tanh).tanh(); }},
    {"gelu_layers",
     [](X x) { return x.a + there_and_back(x, [](auto& h) { return at::gelu(h); }); }},
    {"softmax_layers",
     [](X x) { return there_and_back(x, [](auto& h) { return h.softmax(1); }) + x.b; }},
    {"gated_layers",
     [](X x) {
       return there_and_back(x, [&](auto& h) { return at::silu(h) * at::linear(x.c, x.weight); });
     }},
    {"normed_layers",
     [](X x) {
       return at::layer_norm(there_and_back(x, &Tensor::sin), {x.columns()}, x.scale, x.shift,
                             1e-1);
     }},
    {"classifier",
     [](X x) {
       return x.b + at::cross_entropy_loss(there_and_back(x, &Tensor::sigmoid), x.labels, {},
                                           at::Reduction::Sum) /
                        x.rows();
     }},
    {"batched", batched},
    {"cast", [](X x) { return x.a.to(x.type); }},
    {"column_mean", [](X x) { return x.a - x.a.mean(0); }},
});

// A place below `size` for each of `count`, with repeats.
Tensor places(X x, int64_t count, int64_t size, int64_t step = 7) {
  return (at::arange(count, x.labels.options()) * step + x.labels.abs().sum()) % size;
}

// As a graph network does, along twice as many edges as there are rows.
Tensor messages(X x) {
  const Tensor sent = x.a.index_select(0, places(x, 2 * x.rows(), x.rows()));
  const Tensor targets = places(x, 2 * x.rows(), x.rows(), 3).unsqueeze(1).expand_as(sent);
  return at::zeros_like(x.a).scatter_add_(0, targets, sent.tanh());
}

Tensor from_the_end(X x) {
  const Tensor index = places(x, 2 * x.rows(), 2 * x.rows()) - x.rows();
  return x.a.index({index.view({2, x.rows()})}).sum(0) + x.b;
}

Tensor in_blocks(X x) {
  const Tensor blocks = x.a.reshape({x.rows(), std::gcd(x.columns(), 4), -1});
  const Tensor index = places(x, x.rows(), x.rows());
  return (blocks.index_select(0, index) +
          blocks.transpose(0, 1).index({at::indexing::Slice(), index}).transpose(0, 1))
      .reshape(x.a.sizes());
}

Tensor head_scores(X x) {
  if (x.a.numel() == 0) return x.a;
  const int64_t heads = std::gcd(x.columns(), 12);
  const auto by_head = [&](const Tensor& rows) { return rows.reshape({x.rows(), heads, -1}); };
  const Tensor sent = x.a.index_select(0, places(x, x.rows(), x.rows()));
  return (by_head(x.b) + by_head(sent * x.c).sum(2, true) / 8).reshape(x.a.sizes());
}

const auto lookup_calls = std::to_array<Call>({
    {"head_scores", head_scores},
    {"messages", messages},
    {"from_the_end", from_the_end},
    {"in_blocks", in_blocks},
    {"index_add",
     [](X x) { return x.a.index_add(0, places(x, x.rows(), x.rows(), 2).to(at::kInt), x.c, 0.5); }},
    {"index_put",
     [](X x) {
       return x.a.index_put({places(x, x.rows(), x.rows(), 2) - x.rows()}, x.scale, true);
     }},
    {"gather_rows",
     [](X x) {
       return x.a.gather(0, (x.labels.abs() % x.rows()).unsqueeze(1).expand_as(x.a)) * x.b;
     }},
    {"columns", [](X x) { return x.a.index_select(1, places(x, x.columns(), x.columns())); }},
    {"elements",
     [](X x) {
       return x.a * x.scale.index_select(0, places(x, x.rows(), x.columns())).unsqueeze(1);
     }},
    {"whole_numbers",
     [](X x) {
       return x.a + x.labels.index({places(x, x.rows(), x.rows())}).remainder(3).unsqueeze(1);
     }},
    {"roll", [](X x) { return x.a.roll({-1, 5}, {0, 1}) + x.b.roll(x.columns(), 1); }},
});

// As [batch, heads, length, width]. The columns are a multiple of 48, and the rows of 2.
Tensor heads_of(const Tensor& matrix) {
  return matrix.reshape({2, matrix.size(0) / 2, 3, -1}).transpose(1, 2);
}

Tensor without_heads(const Tensor& heads) {
  return heads.transpose(1, 2).flatten(2).flatten(0, 1);
}

Tensor rotary(X x, const Tensor& heads) {
  const Tensor angles = heads_of(x.c)[0][0].detach();
  const std::vector<Tensor> halves = heads.chunk(2, -1);
  return without_heads(heads * angles.cos() + at::cat({-halves[1], halves[0]}, -1) * angles.sin());
}

Tensor normed_rotary(X x) {
  const Tensor heads = heads_of(x.a).transpose(1, 2);
  return rotary(x, (heads * (heads.pow(2).mean(-1, true) + 1).rsqrt()).transpose(1, 2));
}

Tensor packed_thirds(X x) {
  const std::vector<Tensor> thirds = (x.a + x.shift).reshape({x.rows(), 3, -1}).unbind(1);
  return at::stack({thirds[1].tanh(), thirds[0] * thirds[2], thirds[2]}).transpose(0, 1).flatten(1);
}

const auto piece_calls = std::to_array<Call>({
    {"rotary", [](X x) { return rotary(x, heads_of(x.a)); }},
    {"normed_rotary", normed_rotary},
    {"packed_thirds", packed_thirds},
    {"permuted", [](X x) { return without_heads(heads_of(x.a.tanh()).contiguous() * 2) + x.b; }},
    {"gated_halves",
     [](X x) {
       const std::vector<Tensor> halves = (x.a * x.scale).chunk(2, 1);
       return at::cat({at::silu(halves[0]) * halves[1], halves[0]}, 1).softmax(1) + x.b;
     }},
    {"stacked_rows",
     [](X x) {
       const std::vector<Tensor> halves = x.a.chunk(2, 0);
       return at::layer_norm(at::cat({halves[1].sin(), halves[0] + 1}), {x.columns()}, {}, {},
                             1e-2);
     }},
    {"short_sums",
     [](X x) {
       const Tensor pairs = (x.a * x.c).reshape({x.rows() / 2, 2, -1});
       return x.b +
              (pairs.sum(1, true) + pairs.detach().amax(1, true)).expand_as(pairs).flatten(0, 1);
     }},
    {"short_softmax", [](X x) { return x.a.reshape({-1, 3}).softmax(1).view(x.a.sizes()) + x.b; }},
});

// Each row is a group.
Tensor plain_group_norm(X x) {
  if (x.a.numel() == 0) return x.a;
  const Tensor images = x.a.reshape({x.rows(), std::gcd(x.columns(), 12), -1}).contiguous();
  return at::group_norm(images.to(at::promote_types(images.scalar_type(), at::kFloat)), 1, {}, {},
                        1e-2)
      .view(x.a.sizes());
}

// Their gradients subtract a plain mean, which has no digits left here in eager either.
Tensor deviations(X x) {
  if (x.columns() < 2 || x.rows() == 0) return x.b;
  const Tensor a = x.a.detach();
  return x.b / (a.std(1, true, true) + 1) + (a.var(1, false, true) + 1).rsqrt();
}

const auto statistic_calls = std::to_array<Call>({
    {"layer_norm", [](X x) { return at::layer_norm(x.a, {x.columns()}, x.scale, x.shift, 1e-2); }},
    {"plain_layer_norm",
     [](X x) { return at::layer_norm(x.a, {x.columns()}, {}, {}, 1e-2) + x.b; }},
    {"rms_norm", [](X x) { return at::rms_norm(x.a, {x.columns()}, x.scale, 1e-2); }},
    {"batch_norm", batch_norm},
    {"group_norm", group_norm},
    {"plain_group_norm", plain_group_norm},
    {"deviations", deviations},
    {"softmax", [](X x) { return x.a.softmax(1) + x.b; }},
});

// Each is a few correctly rounded operations, with numbers that no 16-bit type holds.
const auto threshold_calls = std::to_array<Call>({
    {"sub_relu", [](X x) { return (x.a - 0.3).relu(); }},
    {"add", [](X x) { return x.a + 0.7; }},
    {"rsub_relu", [](X x) { return (0.7 - x.a).relu() + x.b; }},
    {"mul", [](X x) { return x.a * 0.7 - x.b; }},
    {"floor_of_quotient", [](X x) { return (x.a / 0.1).floor() * x.b; }},
    {"threshold", [](X x) { return at::threshold(x.a, 0.3, -0.7); }},
    {"hardtanh", [](X x) { return at::hardtanh(x.a, -0.7, 0.3); }},
    {"clamp", [](X x) { return x.a.clamp(-0.3, 0.7); }},
    {"leaky_relu", [](X x) { return at::leaky_relu(x.a + 0.3, 0.3); }},
    {"above", [](X x) { return at::where(x.a > 0.3, x.a, x.b); }},
    {"at_most", [](X x) { return x.a.masked_fill(x.b <= -0.7, 0.3); }},
    {"equal", [](X x) { return x.a * (x.b != 0.7) + (x.a == 0.3); }},
    {"maximum", [](X x) { return at::maximum(x.a, x.c); }},
    {"cast", [](X x) { return x.a.to(x.type); }},
});

}  // namespace

CallTables call_tables() {
  return {calls,       rarer_calls,     layer_calls,    lookup_calls,
          piece_calls, statistic_calls, threshold_calls};
}

}  // namespace stepgraph::test
