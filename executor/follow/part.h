// What a stretch of host code did to tensors, so that it can be done again without that code. The
// host language proves that the code has no other effect, and reads nothing else that has changed.
// A Part checks the rest: torch's modes, and all that the code could see of each tensor.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <variant>
#include <vector>

#include "stepgraph/executor/follow/follower.h"
#include "stepgraph/executor/outside/anchor.h"

namespace stepgraph {

/// All that host code can see of a tensor without reading it.
struct Appearance {
  static Appearance of(const at::Tensor& tensor);
  bool describes(const at::Tensor& tensor) const;

  bool defined = false;
  Layout layout;  ///< whose offset is not compared
  caffe2::TypeMeta type;
  c10::DispatchKeySet keys;
  c10::Device device = c10::kCPU;
  bool requires_grad = false;
};

class Part : public std::enable_shared_from_this<Part> {
 public:
  struct Results {
    std::vector<at::Tensor> returned;
    std::vector<at::Tensor> saved;  ///< for backward
  };

  /// Whether it holds for these arguments now.
  bool fits(std::span<const at::Tensor> arguments) const;
  /// Whether it fits, and each truth value that its code has read would come out the same.
  bool takes_its_branches(Follower& follower, std::span<const at::Tensor> arguments);
  /// As a whole call, in one launch. Without a graph it does nothing.
  std::optional<Results> replay(Follower& follower, std::span<const at::Tensor> arguments);
  /// Inside a call: puts its work on the tape, unless a tensor cannot wait there.
  std::optional<Results> append(Follower& follower, std::span<const at::Tensor> arguments);

  /// One that has turned out to be all of its graph launches that itself from then on.
  void note_run_with(const Trace& whole) { runs_alone_ = whole == segment_->trace; }

  /// For one of its updates, in their order.
  void set_settings(size_t update, std::span<const double> settings);
  size_t length() const { return segment_->trace.entries.size(); }
  /// Whether a tensor that it reaches has other memory, so that it can never fit again.
  bool is_stale() const;

 private:
  friend class PartRecorder;

  /// The arguments come first, and then the tensors that the code reaches by itself.
  struct Source {
    at::Tensor tensor;  // unless it is an argument
    Appearance appearance;
    Appearance gradient;
    c10::Storage storage;   // likewise
    bool is_empty = false;  // that storage, as a gathered weight's is between its uses
    bool is_wrapper = false;
    bool watches_gradient = false;
    uintptr_t hook = 0;  // on that gradient
    int same_as = -1;    // for an argument: the first source that is the same tensor
  };
  struct Bump {
    int source = 0;
    bool in_gradient = false;
    int64_t times = 0;  // of its version counter
  };
  /// A place in a source's memory, or in that of its gradient.
  struct Place {
    int source = 0;
    bool in_gradient = false;
    int64_t shift = 0;  // in bytes, from the tensor's first element
  };
  struct External {
    std::vector<Place> places;  // which have to agree
    int64_t bytes = 0;
    bool written = false;
  };
  /// With each of its externals as a part of one of the Part's.
  struct Check {
    Condition condition;
    std::vector<std::pair<size_t, int64_t>> places;
  };
  struct Made {
    enum class Kind : uint8_t { undefined, source, view_of_source, kept, unset };
    Kind kind = Kind::undefined;
    int index = 0;
    View view;
    std::string history;  // the name of its last node, which backward has been through
  };

  const at::Tensor& tensor_of(int source, std::span<const at::Tensor> arguments) const;
  Window window_of(const Place& place, std::span<const at::Tensor> arguments) const;
  bool bind(std::span<const at::Tensor> arguments);
  bool has_aliases() const;
  bool conditions_hold(const Tape& tape) const;
  bool meets_bad_index() const;
  void take_counts();
  std::optional<Results> launch(Follower& follower, std::span<const at::Tensor> arguments);
  at::Tensor make(const Made& made, const std::vector<c10::Storage>& kept,
                  std::span<const at::Tensor> arguments) const;
  Results finish(const std::vector<c10::Storage>& kept,
                 std::span<const at::Tensor> arguments) const;

  std::shared_ptr<Segment> segment_;
  TraceArguments bound_;
  Modes modes_;
  c10::Device device_ = c10::kCPU;
  c10::DeviceIndex current_gpu_ = -1;
  bool runs_alone_ = false;
  bool sees_gradients_ = false;
  size_t arguments_ = 0;
  size_t visible_arguments_ = 0;
  std::vector<Source> sources_;
  ska::flat_hash_map<const c10::TensorImpl*, int> reached_;
  std::vector<External> externals_;
  std::vector<int> moving_;  // those of them that are an argument's or a gradient's
  std::vector<c10::Storage> literals_;
  std::vector<at::Generator> generators_;
  std::vector<Check> checks_;
  HostDraws draws_;
  std::vector<Bump> bumps_;
  std::vector<Follower::Update> updates_;
  std::vector<std::pair<int, Made>> gradients_;  // by source
  std::vector<Made> returned_;
  std::vector<Made> saved_;
};

/// Watches one run of host code inside a followed call.
class PartRecorder {
 public:
  /// The code can tell whether two of the first `visible` arguments are one tensor. It looks at
  /// gradients, or runs backward, only with `sees_gradients`. The proof then covers these `hooks`
  /// on them. `wrappers` hold other tensors that are reached, as DTensors do, and the caller sets
  /// their gradients.
  PartRecorder(Follower& follower, const std::vector<at::Tensor>& arguments, size_t visible,
               const std::vector<at::Tensor>& reached, bool sees_gradients,
               std::unordered_set<uintptr_t> hooks, const std::vector<at::Tensor>& wrappers);
  ~PartRecorder();
  PartRecorder(const PartRecorder&) = delete;
  PartRecorder& operator=(const PartRecorder&) = delete;

  /// The last time that tensor work did not simply go on the tape, if there was one.
  std::optional<Reason> last_break() const;

  /// The Part, or what stands in its way. `histories` go with the returned tensors. Nothing but
  /// those, the saved ones and gradients may still hold what the code has made, unless it is a
  /// trial, whose Part must not be used.
  std::variant<std::shared_ptr<Part>, Reason> finish(const Part::Results& results,
                                                     const std::vector<std::string>& histories,
                                                     bool is_trial);

 private:
  struct Before {
    at::Tensor tensor;
    int64_t version = 0;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> gradient;
    int64_t gradient_version = 0;
  };
  struct Span {
    Part::Place place;
    int64_t start = 0;
    int64_t end = 0;
  };

  void add_source(const at::Tensor& tensor, bool is_wrapper = false);
  void find_externals(const Tape::Stretch& stretch);
  void add_check(const Condition& condition, const Tape::Stretch& stretch);
  Part::Made describe(const at::Tensor& tensor, bool is_saved);
  void note_effects();

  Follower& follower_;
  Tape::Mark mark_;
  int64_t breaks_;
  size_t updates_;
  size_t conditions_;
  size_t draws_;
  size_t outer_answer_;
  std::unordered_set<uintptr_t> hooks_;
  std::shared_ptr<Part> part_ = std::make_shared<Part>();
  const char* obstacle_ = nullptr;
  std::vector<Before> before_;
  std::unordered_map<const c10::StorageImpl*, std::vector<Span>> spans_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> pins_;
  std::unordered_map<const c10::StorageImpl*, int> kept_;
  std::vector<bool> is_owned_;  // by kept buffer
};

}  // namespace stepgraph
