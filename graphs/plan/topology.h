#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "stepgraph/support/error.h"
#include "stepgraph/support/priority.h"

namespace stepgraph {

enum class Topology : uint8_t {
  serial,    ///< everything on one stream
  overlap,   ///< one compute stream, and collectives on their own
  parallel,  ///< independent work on several streams, and collectives on their own
  custom,    ///< `overlap`, with the streams, placements and orders that the caller adds
  measured,  ///< the fastest of the first three, as timed while compiling
};

constexpr std::string_view name_of(Topology topology) {
  if (topology == Topology::serial) return "serial";
  if (topology == Topology::overlap) return "overlap";
  if (topology == Topology::measured) return "measured";
  return topology == Topology::parallel ? "parallel" : "custom";
}

/// The streams that `custom` has without naming them.
inline constexpr std::string_view main_stream_name = "main";
inline constexpr std::string_view comm_stream_name = "comm";

/// Most compute streams that `parallel` may use, and most streams that `custom` may name.
inline constexpr int stream_limit = 32;

struct NamedStream {
  std::string name;
  Priority priority = Priority::normal;
};

/// Puts the calls inside a Scope, and their backward calls, on a stream. The innermost one wins.
struct Placement {
  std::string scope;
  std::string stream;
  Location where;
};

/// Starts all of `later` after all of `earlier` has ended. Each names calls: `x` is the forward
/// calls in the scope x, `x.backward` their backward calls, and `bucket.0` the reduction of the
/// first gradient bucket.
struct Ordering {
  std::string later;
  std::string earlier;
  Location where;
};

struct StreamOptions {
  Topology topology = Topology::parallel;
  Priority comm_priority = Priority::high;
  int max_streams = 16;  ///< compute streams for `parallel` and `measured`

  // Only `custom` reads these.
  std::vector<NamedStream> streams;
  std::vector<Placement> placements;
  std::vector<Ordering> orderings;

  /// Seconds after which `measured` starts no further candidate.
  double budget_s = 10;

  /// Each communicator gets a stream of its own. The compiler sets it where NCCL itself starts all
  /// collectives in the order of their capture, since otherwise two of them can deadlock.
  bool overlaps_communicators = false;
};

}  // namespace stepgraph
