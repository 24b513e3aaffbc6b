#include "stepgraph/trainer/cli/train/trainer.h"

#include <algorithm>
#include <cmath>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>
#include <fmt/format.h>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/support/cuda.h"
#include "stepgraph/trainer/cli/common/progress.h"

namespace stepgraph::cli {
namespace {

constexpr double run_seconds = 0.05;
constexpr int64_t longest_run = 128;  // two fit in the executor's queue, so no launch waits
constexpr int64_t timed_steps_each_run = 4;

// What a rank asks all ranks to do at the end of a step.
enum Wish : uint8_t { go_on, save, stop };

// A point in the current stream's work.
class Moment {
 public:
  explicit Moment(c10::Device device) {
    if (device.is_cpu()) return;
    event_ = make_event(true);
    check_cuda(cudaEventRecord(event_.get(), c10::cuda::getCurrentCUDAStream()), "timing steps");
  }

  // Waits for this moment.
  double seconds_after(const Moment& earlier) const {
    if (!event_) return earlier.host_.seconds() - host_.seconds();
    float milliseconds = 0;
    check_cuda(cudaEventSynchronize(event_.get()), "waiting for a step");
    check_cuda(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()),
               "timing steps");
    return milliseconds / 1e3;
  }

 private:
  Stopwatch host_;
  CudaEvent event_;
};

// Steps that were launched in a row. Its tensors are on the host once it has ended.
struct Run {
  Moment start;
  std::optional<Moment> end;
  std::optional<Replay> last;
  int64_t steps = 0;
  int64_t rows = 0;
  std::vector<Progress> marks;  // the steps to show
  at::Tensor losses;            // theirs
  at::Tensor reports;           // their guard's
  at::Tensor wish;              // the strongest of any rank
  std::vector<std::pair<Moment, Moment>> timed_steps;
};

// From a GPU this is a copy to pinned memory that does not wait.
at::Tensor to_host(const std::vector<at::Tensor>& tensors) {
  return tensors.empty() ? at::Tensor() : at::stack(tensors).to(at::kCPU, /*non_blocking=*/true);
}

int64_t next_multiple(int64_t step, int64_t every, int64_t limit) {
  return every > 0 ? std::min(step - step % every + every, limit) : limit;
}

class NotFinite : public Error {
 public:
  using Error::Error;
};

void check_finite(double loss, const char* name, int64_t step) {
  if (std::isfinite(loss)) return;
  throw NotFinite(
      fmt::format("The {} is {} at step {}. Lower optimizer.lr, set optimizer.clip or "
                  "optimizer.skip, or scale the inputs down.",
                  name, std::isnan(loss) ? "not a number" : "infinite", step));
}

// For work on the way out, whose error must not hide the first.
void note_failure(const Console& console, const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    console.note(error.what());
  }
}

// Launches steps in runs of about `run_seconds`, and looks at each run while the GPU works on the
// next. All ranks look at the same steps, so they fail, save and stop together.
class Trainer {
 public:
  Trainer(Executor& executor, const Console& console, int64_t steps,
          const checkpoint::Scores& scores, Record* record)
      : executor_(executor),
        job_(executor.job()),
        console_(console),
        record_(record),
        first_step_(job_.steps()),
        steps_(steps),
        display_(console, job_.file().train.log_every),
        outcome_{.scores = scores} {}

  Outcome train() {
    const int64_t validate_every = job_.file().train.validate_every;
    const int64_t save_every = record_ != nullptr ? job_.file().checkpoints.every : 0;
    // A run that had stopped early is only evaluated.
    outcome_.stopped_early = is_out_of_patience();
    if (outcome_.stopped_early) steps_ = job_.steps();
    do {
      const int64_t to_validate = next_multiple(job_.steps(), validate_every, steps_);
      const int64_t to_save = next_multiple(job_.steps(), save_every, steps_);
      const Wish wish = train_until(std::min(to_validate, to_save));
      const bool is_due = record_ != nullptr && (wish != go_on || job_.steps() >= to_save);
      bool is_best = false;
      try {
        is_best = job_.steps() >= to_validate && validate();
      } catch (const std::exception& error) {
        // A save needs all ranks, and only the loss is sure to be the same on all.
        if (is_due && (job_.ranks() == 1 || dynamic_cast<const NotFinite*>(&error) != nullptr))
          save_before_failing();
        throw;
      }
      if (job_.steps() >= to_validate && is_out_of_patience()) outcome_.stopped_early = true;
      if (is_due || ((is_best || outcome_.stopped_early) && record_ != nullptr)) {
        executor_.synchronize();
        record_->save(outcome_.scores);
      }
      outcome_.interrupted = wish == stop && job_.steps() < steps_ && !outcome_.stopped_early;
    } while (job_.steps() < steps_ && !outcome_.interrupted && !outcome_.stopped_early);
    return outcome_;
  }

 private:
  // By the steps since the best validation, which a checkpoint keeps.
  bool is_out_of_patience() const {
    const TrainSpec& train = job_.file().train;
    const std::optional<int64_t> best = outcome_.scores.best_validation_step;
    return train.patience && best && job_.steps() < steps_ &&
           (job_.steps() - *best) / train.validate_every >= *train.patience;
  }

  // The validation's error is the one to report, so those on the way are only noted.
  void save_before_failing() {
    note_failure(console_, [&] {
      executor_.synchronize();
      record_->save(outcome_.scores);
      note_failure(console_, [&] { record_->finish(); });
      // A launcher kills all ranks soon after one has failed.
      if (job_.communicator()) job_.communicator()->exchange("saved");
    });
  }

  Wish train_until(int64_t end) {
    const Stopwatch watch;
    Wish wish = go_on;
    std::optional<Run> unseen;
    while (job_.steps() < end && wish == go_on) {
      adapt_run_length();
      std::optional<Run> run = launch(std::min(run_length_, end - job_.steps()));
      if (job_.device().is_cuda()) std::swap(run, unseen);
      if (run) wish = look_at(*run);
    }
    if (unseen) wish = std::max(wish, look_at(*unseen));
    outcome_.seconds += watch.seconds();
    return wish;
  }

  // Only each time the count of steps has doubled, since the ranks have to agree.
  void adapt_run_length() {
    if (steps_seen_ == 0 || steps_seen_ < 2 * adapted_at_) return;
    adapted_at_ = steps_seen_;
    const double fitting = std::min<double>(run_seconds / recent_step_seconds_, adapted_at_);
    run_length_ = job_.agreed_count(std::clamp<int64_t>(std::llround(fitting), 1, longest_run));
  }

  bool is_logged(int64_t step) const { return step % job_.file().train.log_every == 0; }

  Run launch(int64_t steps) {
    Run run{.start = Moment(job_.device()), .steps = steps};
    const int64_t rows_before = job_.rows_drawn();
    const int64_t timed_every = std::max<int64_t>(1, run_length_ / timed_steps_each_run);
    std::vector<at::Tensor> losses;
    std::vector<at::Tensor> reports;
    for (int64_t left = steps; left-- > 0;) {
      run.last.reset();  // frees its output for this step
      std::optional<Moment> before;
      // The extra step moves the samples through the run, and through the chunks of the data.
      if (record_ != nullptr && job_.steps() % (timed_every + (timed_every > 1 ? 1 : 0)) == 0)
        before.emplace(job_.device());
      run.last = executor_.replay();
      if (before) run.timed_steps.emplace_back(std::move(*before), Moment(job_.device()));
      if (left > 0 && !is_logged(job_.steps())) continue;
      run.marks.push_back({.step = job_.steps(), .steps = steps_, .rate = job_.rate()});
      if (job_.file().loss) losses.push_back(run.last->output());
      if (job_.guard() != nullptr) reports.push_back(run.last->output(1));
    }
    run.losses = to_host(losses);
    run.reports = to_host(reports);
    if (record_ != nullptr) run.wish = gather_wishes();
    run.rows = job_.rows_drawn() - rows_before;
    run.end.emplace(job_.device());
    return run;
  }

  at::Tensor gather_wishes() const {
    const int own = console_.stop_asked() ? stop : record_->save_is_due() ? save : go_on;
    if (!job_.communicator()) return at::full({1}, own, at::kInt);
    const at::Tensor wish = at::full({1}, own, at::dtype(at::kInt).device(job_.device()));
    job_.communicator()->all_reduce(wish, Reduction::max).wait();
    return to_host({wish});
  }

  Wish look_at(const Run& run) {
    double seconds = 0;
    try {
      run.last->synchronize();
      seconds = run.end->seconds_after(run.start);
      if (job_.communicator()) job_.communicator()->check();
    } catch (const CollectiveError&) {
      executor_.synchronize();  // throws it again, with what became of the weights
      throw;
    }
    const auto steps = static_cast<double>(run.steps);
    steps_seen_ += run.steps;
    // The first steps are slow, so the past counts for no more than its share of the steps.
    const double weight = std::max(0.2, steps / static_cast<double>(steps_seen_));
    recent_step_seconds_ = std::lerp(recent_step_seconds_, seconds / steps, weight);
    recent_step_rows_ = std::lerp(recent_step_rows_, static_cast<double>(run.rows) / steps, weight);

    for (size_t index = 0; index < run.marks.size(); ++index) look_at_step(run, index);
    display_.flush();
    note_skips();
    if (record_ == nullptr) return go_on;
    for (const auto& [before, after] : run.timed_steps)
      record_->add_step_time(after.seconds_after(before));
    record_->tend();
    return static_cast<Wish>(run.wish.item<int>());
  }

  void look_at_step(const Run& run, size_t index) {
    Progress progress = run.marks[index];
    progress.step_seconds = recent_step_seconds_;
    progress.samples_per_second = recent_step_rows_ / recent_step_seconds_;
    if (run.losses.defined())
      progress.loss = outcome_.scores.loss = run.losses.const_data_ptr<float>()[index];
    if (run.reports.defined()) {
      outcome_.guard =
          GuardReport::read(run.reports.const_data_ptr<double>() + index * GuardReport::size);
    }
    if (record_ != nullptr &&
        (is_logged(progress.step) || progress.step == 1 || progress.step == steps_)) {
      log(progress);
    }
    if (outcome_.guard) {
      check_patience(*outcome_.guard, progress.step);
    } else if (progress.loss) {
      check_finite(*progress.loss, "loss", progress.step);
    }
    display_.show(progress);
  }

  void log(const Progress& progress) const {
    report::Scalars scalars{progress.step};
    auto& values = scalars.values;
    if (progress.loss) values.emplace_back("loss", *progress.loss);
    if (progress.rate) values.emplace_back("learning_rate", *progress.rate);
    values.emplace_back("step_us", std::round(1e8 * progress.step_seconds) / 100);
    values.emplace_back("samples_per_s", std::round(100 * progress.samples_per_second) / 100);
    if (const std::optional<GuardReport>& guard = outcome_.guard) {
      values.emplace_back("gradient_norm", guard->norm);
      values.emplace_back("skipped_updates", guard->skipped);
      if (job_.file().precision == Precision::fp16)
        values.emplace_back("loss_scale", guard->loss_scale);
    }
    record_->log(std::move(scalars));
  }

  void check_patience(const GuardReport& guard, int64_t step) const {
    if (guard.skipped_in_a_row < job_.file().optimizer->patience) return;
    throw Error(fmt::format(
        "The last {} updates up to step {} were all skipped, so the run has stopped learning. {}",
        guard.skipped_in_a_row, step,
        std::isfinite(guard.norm)
            ? fmt::format("The gradients' norm is {:.4g}: raise optimizer.skip.above, or lower "
                          "optimizer.lr.",
                          guard.norm)
            : "The gradients are not finite: lower optimizer.lr, or scale the inputs down."));
  }

  void note_skips() {
    if (!outcome_.guard || outcome_.guard->skipped == skips_noted_) return;
    skips_noted_ = outcome_.guard->skipped;
    display_.keep(fmt::format("{}  {} skipped so far{}",
                              step_label(first_step_ + steps_seen_, steps_),
                              counted(skips_noted_, "update"),
                              job_.file().precision == Precision::fp16
                                  ? fmt::format("  loss scale {}", outcome_.guard->loss_scale)
                                  : ""));
  }

  // Returns whether the loss is the best so far.
  bool validate() {
    const std::optional<Evaluation>& evaluation = outcome_.evaluation = job_.evaluate();
    if (!evaluation) return false;
    check_finite(evaluation->loss, "validation loss", job_.steps());
    const std::optional<double>& accuracy = evaluation->accuracy;
    display_.keep(fmt::format("{}  validation loss {:#.4g}{}", step_label(job_.steps(), steps_),
                              evaluation->loss,
                              accuracy ? fmt::format("  accuracy {:.4f}", *accuracy) : ""));
    if (record_ != nullptr && (steps_seen_ > 0 || first_step_ == 0)) {
      report::Scalars scalars{.step = job_.steps(),
                              .values = {{"validation_loss", evaluation->loss}}};
      if (accuracy) scalars.values.emplace_back("validation_accuracy", *accuracy);
      record_->log(std::move(scalars));
    }
    checkpoint::Scores& scores = outcome_.scores;
    if (scores.best_validation_loss && *scores.best_validation_loss <= evaluation->loss)
      return false;
    scores = {scores.loss, evaluation->loss, job_.steps()};
    return true;
  }

  Executor& executor_;
  Job& job_;
  const Console& console_;
  Record* record_;
  int64_t first_step_;
  int64_t steps_;
  ProgressDisplay display_;
  Outcome outcome_;
  int64_t steps_seen_ = 0;
  int64_t skips_noted_ = 0;
  int64_t run_length_ = 1;
  int64_t adapted_at_ = 0;
  double recent_step_seconds_ = 0;
  double recent_step_rows_ = 0;
};

}  // namespace

Outcome train(Executor& executor, const Console& console, int64_t steps,
              const checkpoint::Scores& scores, Record* record) {
  const auto run = [&] { return Trainer(executor, console, steps, scores, record).train(); };
  if (record == nullptr) return run();
  console.defer_signals();
  Outcome outcome;
  try {
    outcome = run();
  } catch (const std::exception&) {
    // A run that fails leaves its metrics and its report too.
    note_failure(console, [&] { record->finish(); });
    throw;
  }
  record->finish();
  return outcome;
}

}  // namespace stepgraph::cli
