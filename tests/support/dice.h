#pragma once

#include <functional>

#include "stepgraph/graphs/program/operators.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/target.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/kernels/kernel.h"

namespace stepgraph::test {

/// A target on which generated kernels always win, fewer beat more, and a seed picks among tiles.
inline Target dice(uint64_t seed, int most_cluster) {
  return {most_cluster, [seed](const std::vector<Node>& calls, const std::vector<Buffer>&) {
            std::vector<double> times;
            times.reserve(calls.size());
            for (const Node& call : calls) {
              const size_t luck =
                  std::hash<std::string>()(std::to_string(seed) + to_text(call)) % 100;
              const bool is_librarys =
                  call.op == own_calls::Matmul::op || call.op == own_calls::Convolution::cudnn_op ||
                  call.op.starts_with("aten::sort") || has_trait(call.op, Trait::cudnn) ||
                  has_trait(call.op, Trait::fused_attention);
              const double own = call.op == own_calls::ScaledMatmul::op ? 1e4 : 100;
              times.push_back(is_librarys ? 1e6 : own + static_cast<double>(luck));
            }
            return times;
          }};
}

/// The largest cluster that a test's device has. The interpreter takes any.
inline int most_cluster(bool on_gpu) {
  return on_gpu && compute_capability() < 90 ? 1 : Target().most_cluster;
}

}  // namespace stepgraph::test
