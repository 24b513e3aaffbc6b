#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using fusion::Rewriter;
using own_calls::Matmul;
using own_calls::view_at;

bool is_one(const Argument& number) {
  return (number.get<int64_t>() != nullptr && *number.get<int64_t>() == 1) ||
         (number.get<double>() != nullptr && *number.get<double>() == 1);
}

// A matmul with a side of 1 is a loop's work.
bool suits_cublas(const View& matrix, DType type) {
  const size_t rank = matrix.sizes.size();
  return matrix.dtype == type && is_matrix(matrix) && matrix.numel() > 0 &&
         matrix.sizes[rank - 1] > 1 && matrix.sizes[rank - 2] > 1;
}

std::optional<Node> as_matmul(const Node& node) {
  const bool biased = node.op == "aten::addmm";
  if ((!biased && node.op != "aten::mm" && node.op != "aten::bmm") || !node.results[0]) {
    return std::nullopt;
  }
  View out = *node.results[0];
  const View& left = view_at(node, biased ? 1 : 0);
  const View& right = view_at(node, biased ? 2 : 1);
  const DType type = out.dtype;
  if ((type != DType::f32 && type != DType::bf16 && type != DType::f16) || !is_plain(out) ||
      !suits_cublas(out, type) || !suits_cublas(left, type) || !suits_cublas(right, type)) {
    return std::nullopt;
  }
  if (biased &&
      (view_at(node, 0).sizes != std::vector{out.sizes[1]} || view_at(node, 0).strides[0] != 1 ||
       !is_one(node.arguments[3]) || !is_one(node.arguments[4]))) {
    return std::nullopt;
  }
  out.written = true;
  Node call = node;
  call.op = Matmul::op;
  call.arguments = {
      {std::move(out)}, {left}, {right}, biased ? node.arguments[0] : Argument(), {false}};
  call.results.clear();
  call.take_in(node);
  return call;
}

void take_in_relu(Rewriter& rewriter, int entry, bool keep_scopes) {
  Node call = rewriter[entry].node;
  View out = view_at(call, Matmul::out);
  const std::set<int>& users = rewriter.users(out.buffer);
  if (users.size() < 2) return;
  const int next = *users.upper_bound(entry);
  const Node& relu = rewriter[next].node;
  const bool apart = relu.op == "aten::relu" && users.size() == 2 &&
                     rewriter.is_private(out.buffer) && is_plain(*relu.results[0]);
  if ((!apart && relu.op != "aten::relu_") || relu.fence || !is_plain(view_at(relu, 0)) ||
      view_at(relu, 0).dtype != out.dtype || view_at(relu, 0).numel() != out.numel() ||
      (keep_scopes && !fusion::same_scope(call, relu))) {
    return;
  }
  if (apart) out.buffer = relu.results[0]->buffer;
  call.arguments[Matmul::out] = {std::move(out)};
  call.arguments[Matmul::relu] = {true};
  call.take_in(relu);
  rewriter.remove(next);
  rewriter.replace(entry, std::move(call));
}

// Hands matmuls to cuBLASLt, with their bias and ReLU.
Program form_matmuls(Program program, const PassOptions& options) {
  Rewriter rewriter(std::move(program));
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    std::optional<Node> call = as_matmul(rewriter[entry].node);
    if (!call) continue;
    rewriter.replace(entry, std::move(*call));
    take_in_relu(rewriter, entry, options.keep_scopes);
  }
  return std::move(rewriter).finish();
}

const RegisterPass matmuls_pass("matmuls", form_matmuls);

}  // namespace
}  // namespace stepgraph
