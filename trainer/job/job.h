// What a step file describes, as an ordinary step for the executor. The same functions run eagerly
// and compiled, which is how `verify` and `bench` can compare the two.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/executor/executor.h"
#include "stepgraph/executor/optim/data_parallel.h"
#include "stepgraph/executor/optim/gradient_guard.h"
#include "stepgraph/trainer/data/dataset.h"
#include "stepgraph/trainer/layers/model.h"
#include "stepgraph/trainer/stepfile/step_file.h"

namespace stepgraph {

class Feed;

/// For a step that comes from a step file.
struct JobOptions {
  /// Without it: this rank's GPU if there is one, else the CPU.
  std::optional<c10::Device> device;
  /// As `--set` takes them: `optimizer.lr=3e-4`.
  std::vector<std::string> overrides;
  /// Without it: the ranks that torchrun or `--ranks` started, if any.
  std::shared_ptr<Communicator> communicator;
  /// Passes to leave out, and more to run. The file sets the bucket size.
  PassOptions passes;
  /// The data of another job of this file, which then need not be read again.
  std::shared_ptr<Dataset> dataset;
  /// As in CompileOptions.
  bool check = true;
  bool exclusive_weights = false;
};

/// The held-out rows of all ranks, in evaluation mode.
struct Evaluation {
  int64_t rows = 0;
  double loss = 0;
  std::optional<double> accuracy;  ///< for classifiers
};

/// Reads a step file's data, as its loss needs it.
std::shared_ptr<Dataset> load_dataset(const StepFile& file, int ranks);

/// Throws InputError unless the model can take the data's labels, and every batch that a rank gets.
void check_fit(const StepFile& file, const ModelSummary& model, const Dataset& dataset, int ranks);

/// The file with what it leaves to the data filled in: the steps of its epochs, how often it
/// validates to stop early, and balanced class weights.
StepFile fitted_to(StepFile file, const Dataset& dataset, int ranks);

/// The device that the options name, or else a GPU if there is one. Only then is the driver asked.
c10::Device wanted_device(const JobOptions& options);

/// The ranks that torchrun or `--ranks` started, with the file's settings. Null for one.
std::shared_ptr<Communicator> join_ranks(const StepFile& file, c10::Device device);

/// For a model whose collective layers use `communicator`, which may be null.
ModelOptions model_options(c10::Device device, const std::shared_ptr<Communicator>& communicator);

/// A step file made real on one rank: its data, model and optimizer, and its step as a plain
/// function that can run eagerly or be compiled.
class Job final : public BatchSource, public std::enable_shared_from_this<Job> {
 public:
  /// Seeds torch's generators: with the file's seed for the weights, then with seed + rank.
  /// All ranks call it together, and all throw InputError if their files or their data differ.
  static std::shared_ptr<Job> load(const std::filesystem::path& file,
                                   const JobOptions& options = {});
  ~Job() override;

  const StepFile& file() const { return file_; }
  c10::Device device() const { return device_; }
  const Dataset& dataset() const { return *dataset_; }
  const std::shared_ptr<Dataset>& shared_dataset() const { return dataset_; }
  /// Takes the same rows in another arrangement, from their start. `input_order` is as in Arranged.
  void replace_data(std::shared_ptr<Dataset> dataset, const std::vector<size_t>& input_order);
  /// What became of the data's gaps and of the file's `weights`, as sentences for the user.
  const std::vector<std::string>& notes() const { return notes_; }
  /// Options for another job of the same file, which shares this one's data and ranks.
  JobOptions beside(JobOptions options) const;
  bool streams_data() const;
  Model& model() { return *model_; }
  /// The model's, detached. Sharded parameters are whole copies on the CPU, so then all ranks call
  /// it together.
  std::vector<NamedTensor> whole_state_dict() const;
  /// Null without one. Its groups are Model::parameter_groups.
  torch::optim::Optimizer* optimizer() const { return optimizer_.get(); }
  /// Null unless the file skips updates or trains in fp16.
  const GradientGuard* guard() const { return guard_ ? &*guard_ : nullptr; }
  /// Under `shard: optimizer`, Sharding::gather_state. Otherwise nothing.
  void gather_optimizer_state() const;
  /// Null for one rank, unless it simulates a link.
  const std::shared_ptr<Communicator>& communicator() const { return communicator_; }

  int rank() const;
  int ranks() const;
  /// The first rank's `count`, for a number of steps that each rank has chosen by its own clock.
  int64_t agreed_count(int64_t count) const;

  /// The next training batch: the inputs, then the target if there is one. A micro-batch, or a
  /// short batch on several ranks, goes on with a plain number, its share of the step's rows. A
  /// micro-batch ends in whether it is the step's last.
  Inputs next_inputs() override;
  /// The batches up to the end of the step.
  std::vector<Inputs> next_step();
  bool ends_step(const Inputs& inputs) const override;
  /// What this rank's loss on that batch counts for in the step's.
  double share_of(const Inputs& inputs) const;
  /// For each size of step, its last batch, after one of the earlier ones if it has any.
  std::vector<std::vector<Inputs>> example_steps() const;
  std::vector<Inputs> examples() const override;
  /// The rows, on all ranks together, that `next_inputs` has handed out.
  int64_t rows_drawn() const { return rows_drawn_; }

  /// Counts a step, and gives the optimizer that step's rate. A replay does this by itself.
  void begin_step() override;
  int64_t steps() const { return steps_; }
  /// The first group's rate in the last step.
  std::optional<double> rate() const;

  struct Position {
    int64_t steps = 0;
    int64_t rows_drawn = 0;
    DataPosition data;
  };
  /// How far the schedule and the data have come. Throws Error in the middle of a step.
  Position position() const;
  void seek(const Position& position);

  /// One batch up to the update: forward, and with an optimizer backward and, for a step's last,
  /// the reduction. That one returns the loss, as a mean over all the step's rows, or without a
  /// loss the model's output.
  at::Tensor compute(const Inputs& inputs);
  /// The rest of the step: clipping and the update. With a guard it returns its report, which is
  /// a replay's second output.
  at::Tensor update();

  /// What `compile` uses: the file's streams, buckets and optimizer.
  CompileOptions compile_options() const;
  /// `compute` and `update` for every kind of batch. The executor keeps the job alive.
  Executor compile(const CompileOptions& options);

  /// Replays an evaluation graph, which it compiles on first use, and waits for it. All ranks call
  /// it together. Nothing without a loss or held-out rows.
  std::optional<Evaluation> evaluate();
  /// How many evaluation graphs there are.
  int64_t evaluation_captures() const { return evaluator_ ? evaluator_->captures() : 0; }

 private:
  struct Forward {
    at::Tensor output;
    at::Tensor loss;
  };

  Job(StepFile file, const JobOptions& options);

  bool accumulates() const { return file_.train.accumulate > 1; }
  bool shards(CollectivesSpec::Shard what) const {
    return communicator_ && file_.collectives.shard == what;
  }
  Inputs evaluation_inputs(const Batch& batch) const;
  std::unique_ptr<Feed> make_feed(Split split) const;
  Inputs inputs_of(const Batch& batch, int64_t step_rows, bool last) const;
  Forward forward(const Inputs& inputs, bool training) const;
  void compile_evaluation();

  StepFile file_;
  c10::Device device_;
  CompileOptions compiling_;  // those that do not depend on the model
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Dataset> dataset_;
  std::vector<std::string> notes_;
  std::unique_ptr<Model> model_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::optional<Sharding> sharding_;
  std::shared_ptr<AdoptedOptimizer> adopted_;  // so that its counts outlive an executor
  std::optional<GradientGuard> guard_;
  std::vector<at::Tensor> parameters_;
  std::vector<double> base_rates_;
  double last_factor_ = 1;
  at::Tensor clip_;
  at::Tensor loss_so_far_;  // of a step's earlier micro-batches
  std::unique_ptr<Feed> training_feed_;
  std::unique_ptr<Feed> validation_feed_;
  std::optional<Executor> evaluator_;
  int64_t steps_ = 0;
  int64_t rows_drawn_ = 0;
  int64_t step_rows_ = 0;
  int64_t rows_left_ = 0;  // of those
};

}  // namespace stepgraph
