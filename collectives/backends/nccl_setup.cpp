#include "stepgraph/collectives/backends/nccl_setup.h"

#include <set>

#include <fmt/format.h>
#include <nccl.h>

#include "stepgraph/support/error.h"

namespace stepgraph {

void require_capturable_nccl(int version) {
  if (version >= NCCL_VERSION(2, 9, 6)) return;
  const int major_unit = version < 10000 ? 1000 : 10000;  // the code grew a digit in 2.9
  throw CollectiveError(
      fmt::format("NCCL {}.{}.{} cannot be captured in a CUDA graph. Use 2.9.6 or later, such as "
                  "the one that comes with torch.",
                  version / major_unit, version % major_unit / 100, version % 100));
}

std::string RankSetup::encode() const {
  return machine + '\n' + gpu;
}

RankSetup RankSetup::decode(const std::string& text) {
  const size_t end = text.find('\n');
  return {text.substr(0, end), text.substr(end + 1)};
}

std::map<std::string, std::string> nccl_variables(const Membership& membership,
                                                  const std::vector<RankSetup>& ranks,
                                                  bool may_share) {
  std::set<std::string> gpus;
  std::set<std::string> machines;
  for (const RankSetup& rank : ranks) {
    gpus.insert(rank.gpu);
    machines.insert(rank.machine);
  }
  std::map<std::string, std::string> variables;
  if (gpus.size() < ranks.size()) {
    if (!may_share) refuse_gpu_sharing(membership.size, static_cast<int>(gpus.size()));
    // NCCL refuses two ranks on one GPU, unless it takes them for different machines.
    variables["NCCL_HOSTID"] = fmt::format("stepgraph-rank-{}", membership.rank);
  }
  // It holds for the whole process, so a sub-group on one machine must not set it.
  if (machines.size() == 1 && membership.key.empty()) variables["NCCL_SOCKET_IFNAME"] = "lo";
  // With registration, a capture waits for the peers without a timeout, and a rank may capture
  // alone. NCCL also shares only the physical allocation in which a buffer starts. A tensor in an
  // expandable segment can span several, and a peer would write past the first.
  variables["NCCL_GRAPH_REGISTER"] = "0";
  return variables;
}

}  // namespace stepgraph
