#pragma once

#include <memory>
#include <string>

#include "stepgraph/collectives/common/membership.h"
#include "stepgraph/collectives/watchdog/diagnosis.h"

namespace stepgraph {

class Store;

/// Puts a rank's last word in the store, under its communicator's `prefix`.
void publish_last_word(const Store& store, const std::string& prefix, int rank,
                       const LastWord& word);
std::string last_word_key(const std::string& prefix, int rank);
std::string lifeline_key(const std::string& prefix, int rank);
/// What `rank` last said that it is busy with, or nothing.
std::string work_of(const Store& store, const std::string& prefix, int rank);

/// The watchdog's line to the other ranks. A thread of its own talks to the store, which may be
/// suspended, so no call here waits for it. That thread also tells the others while this rank is
/// Busy, hears when they are, and reports the death of the next rank in the ring.
class Peers {
 public:
  Peers(const Membership& membership, std::string prefix);
  ~Peers();

  /// The last words so far, this rank's among them once the store has it.
  RollCall listen() const;
  void say(const LastWord& word);
  /// Stops talking to the store, and waits a moment for that.
  void hang_up();

 private:
  struct Line;
  std::shared_ptr<Line> line_;
  HelperThread thread_;
};

}  // namespace stepgraph
