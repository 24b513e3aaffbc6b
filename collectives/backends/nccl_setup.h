// What is settled before NCCL starts.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "stepgraph/collectives/common/membership.h"

namespace stepgraph {

/// Throws CollectiveError if `version`, in ncclGetVersion's code, is too old to be captured.
void require_capturable_nccl(int version);

/// What the ranks tell each other before NCCL starts.
struct RankSetup {
  std::string machine;  ///< machine_id()
  std::string gpu;      ///< its UUID

  std::string encode() const;
  static RankSetup decode(const std::string& text);
};

/// The environment variables that NCCL needs on this rank. Throws InputError if ranks share a GPU
/// and `may_share` is false.
std::map<std::string, std::string> nccl_variables(const Membership& membership,
                                                  const std::vector<RankSetup>& ranks,
                                                  bool may_share);

}  // namespace stepgraph
