#include <functional>

#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "stepgraph/collectives/common/busy.h"
#include "stepgraph/collectives/communicator.h"
#include "stepgraph/trainer/cli/common/commands.h"
#include "stepgraph/trainer/cli/common/progress.h"
#include "stepgraph/trainer/cli/train/trainer.h"
#include "stepgraph/trainer/job/agreement.h"
#include "stepgraph/trainer/job/profile.h"

namespace stepgraph::cli {
namespace {

void warn_of_ended_schedule(const Context& context, const StepFile& file, int64_t steps) {
  if (!file.optimizer || steps <= file.train.steps) return;
  const RateSchedule& schedule = file.optimizer->schedule;
  const bool falls =
      schedule.kind == RateSchedule::Kind::linear || schedule.kind == RateSchedule::Kind::cosine;
  if (!falls || steps <= schedule.steps) return;
  context.console.note(fmt::format(
      "The rate's schedule ends at step {}. To stretch it, add --set optimizer.schedule.steps={}.",
      schedule.steps, steps));
}

// What the first rank's `action` returns. If it finds bad input, all ranks throw that.
std::string from_first_rank(const std::shared_ptr<Communicator>& communicator,
                            const std::function<std::string()>& action) {
  if (!communicator) return action();
  std::string own;
  try {
    if (communicator->rank() == 0) own = "+" + action();
  } catch (const InputError& error) {
    own = std::string("-") + error.what();
  }
  const std::string first = communicator->exchange(own).front();
  if (first.starts_with('-')) throw InputError(first.substr(1));
  return first.substr(1);
}

Facts flags_of(const Request& request) {
  Facts flags;
  if (request.steps) flags["--steps"] = std::to_string(*request.steps);
  if (request.no_save) flags["--no-save"] = "given";
  if (request.resume) flags["--resume"] = "given";
  return flags;
}

// The first rank takes the folder, and chooses the checkpoint for all.
std::optional<checkpoint::Found> open_folder(const Context& context, const Job& job,
                                             const std::optional<std::filesystem::path>& existing,
                                             std::optional<RunFolder>& folder) {
  std::optional<checkpoint::Found> found;
  const std::string chosen = from_first_rank(job.communicator(), [&] {
    folder.emplace(existing ? *existing : make_run_folder(context.request), context.request.resume);
    found = folder->newest_checkpoint(context.console);
    return found ? found->folder.string() : "";
  });
  if (job.rank() == 0 || chosen.empty()) return found;
  if (!std::filesystem::exists(chosen)) {
    throw InputError(
        fmt::format("This rank cannot see {}. Put --out on a disk that all ranks share.", chosen));
  }
  return checkpoint::Found{chosen, checkpoint::check(chosen)};
}

// The model is as wide as the checkpoint's categories make it, whichever the rows now have.
void take_width(const Context& context, const checkpoint::Found& found, JobOptions& options) {
  if (found.manifest.layout.inputs[0].encoding.empty()) return;
  const Arranged data = checkpoint::data_to_resume(context.file, options.dataset, found);
  if (data.dataset->layout().inputs[0].shape == options.dataset->layout().inputs[0].shape) return;
  const std::vector<std::string> said = std::exchange(options.dataset, data.dataset)->notes();
  for (const std::string& note : data.notes) context.console.note(note);
  for (const std::string& note : data.dataset->notes()) {
    if (std::ranges::count(said, note) == 0) context.console.note(note);
  }
}

void resume(const Context& context, Job& job, const std::optional<checkpoint::Found>& found) {
  if (!found) {
    if (context.request.resume)
      context.console.note("There is no checkpoint yet, so the run starts at step 0.");
    return;
  }
  const std::vector<std::string> notes = checkpoint::restore(job, *found).notes;
  context.console.print(
      fmt::format("Resuming after step {}, from {}.\n", job.steps(), found->folder.string()));
  for (const std::string& note : notes) context.console.note(note);
}

// The checkpoint is the last of the former model, and the run's own would soon displace it.
void note_other_layers(const Context& context, const Job& job, const checkpoint::Found& found,
                       const std::string& difference) {
  if (job.rank() != 0) return;
  context.console.note(fmt::format(
      "The run goes on as another model: {}. The checkpoint stays as {}.", difference,
      checkpoint::Manager::copy_aside(found.folder, "former-layers").filename().string()));
}

// A checkpoint without the checksum still has the count and the scale.
bool holds_out_other_rows(const Job& job, const std::string& held_out,
                          const checkpoint::Manifest& manifest) {
  if (const auto before = manifest.setting(checkpoint::held_out_setting)) return before != held_out;
  const auto now = checkpoint::settings_of(job);
  const auto differs = [&](const char* name) {
    return manifest.settings.contains(name) && manifest.setting(name) != now.at(name);
  };
  return differs(checkpoint::held_out_count_setting) || differs(checkpoint::scale_setting);
}

// Measured on other rows or other layers, or without its checkpoint, the best so far would keep a
// higher loss from being saved as the best.
checkpoint::Scores scores_of(const Context& context, Job& job, const std::string& held_out,
                             const checkpoint::Found& found) {
  const checkpoint::Scores& scores = found.manifest.scores;
  const std::optional<std::string> other_layers =
      checkpoint::layers_difference(found.manifest, job.file(), job.model().summary());
  if (other_layers) note_other_layers(context, job, found, *other_layers);
  if (!scores.best_validation_step) return scores;
  const int64_t step = *scores.best_validation_step;
  const std::filesystem::path best = checkpoint::Manager(found.folder.parent_path()).place_of(step);
  if (!std::filesystem::exists(best)) {
    context.console.note(fmt::format(
        "The best checkpoint, of step {}, is gone. The next validation becomes the best.", step));
  } else if (!other_layers && !holds_out_other_rows(job, held_out, found.manifest)) {
    return scores;
  } else if (job.rank() == 0) {
    context.console.note(
        fmt::format("The best validation loss, of step {}, was {}. Its "
                    "checkpoint stays as {}, and the next validation becomes the best.",
                    step, other_layers ? "that of other layers" : "on other held-out rows",
                    checkpoint::Manager::copy_aside(best, "former-best").filename().string()));
  }
  return {scores.loss};
}

void describe_run(const Context& context, const Executor& executor, report::Page& page) {
  const Plan& plan = executor.plan();
  page.title = context.request.file;
  page.subtitle = fmt::format("{} in {} on {}, with the {} topology",
                              counted(executor.job().model().summary().parameters, "parameter"),
                              name_of(context.file.precision), context.place(),
                              name_of(context.file.streams.topology));
  page.kinds = executor.job().model().summary().kinds;
  page.memory = {{"weights and state", bytes_of(plan.program, Buffer::Role::outside)},
                 {"inputs", bytes_of(plan.program, Buffer::Role::input)},
                 {"temporaries", plan.memory.bytes(value_region)},
                 {"workspaces", plan.memory.bytes(workspace_region)}};
}

std::string summary_of(const Outcome& outcome, int64_t step, std::optional<double> step_seconds) {
  std::string summary = (outcome.interrupted     ? "Interrupted after "
                         : outcome.stopped_early ? "Stopped early, after "
                                                 : "Done: ") +
                        counted(step, "step");
  if (step_seconds) summary += " at " + format_seconds(*step_seconds) + " a step";
  if (outcome.guard) summary += ", with " + counted(outcome.guard->skipped, "update") + " skipped";
  const auto& [loss, best_loss, best_step] = outcome.scores;
  if (best_step.value_or(step) != step) {
    summary +=
        fmt::format(". The best validation loss was {:#.4g}, at step {}", *best_loss, *best_step);
  }
  return summary + ".\n";
}

Json outcome_object(const Outcome& outcome, const Job& job) {
  const auto& [seconds, scores, evaluation, guard, interrupted, stopped_early] = outcome;
  Json object{{"steps", job.steps()},
              {"loss", or_null(scores.loss)},
              {"validation_loss", evaluation ? Json(evaluation->loss) : Json()},
              {"best_validation_loss", or_null(scores.best_validation_loss)},
              {"best_validation_step", or_null(scores.best_validation_step)},
              {"validation_accuracy", evaluation ? or_null(evaluation->accuracy) : Json()},
              {"skipped_updates", guard ? Json(guard->skipped) : Json()},
              {"loss_scale",
               guard && job.file().precision == Precision::fp16 ? Json(guard->loss_scale) : Json()},
              {"stopped_early", stopped_early},
              {"streamed", job.streams_data()},
              {"evaluation_captures", job.evaluation_captures()}};
  if (interrupted) object["error"] = "Interrupted.";
  return object;
}

}  // namespace

int train_command(const Context& context) {
  const Request& request = context.request;
  const Console& console = context.console;
  const StepFile& file = context.file;
  const bool saves = !request.no_save;

  JobOptions options = context.options;
  const c10::DeviceGuard on_device(*options.device);
  const Stopwatch watch;
  options.communicator = join_ranks(file, *options.device);
  if (options.communicator) require_agreement(*options.communicator, "flags", flags_of(request));
  std::optional<std::filesystem::path> existing;
  const auto look = [&] {
    const Busy busy("looking for a checkpoint");
    existing = existing_run_folder(request);
    if (existing) RunFolder::check(*existing, request.resume);
    return existing && RunFolder::has_checkpoint(*existing) ? existing->string() : "";
  };
  options.overrides =
      overrides_of(request, saves && !from_first_rank(options.communicator, look).empty());
  std::shared_ptr<Job> job = Job::load(request.file, options);
  const int64_t steps = request.steps.value_or(job->file().train.steps);
  warn_of_ended_schedule(context, job->file(), steps);
  const std::vector<std::string> notes = job->notes();
  for (const std::string& note : notes) console.note(note);
  std::optional<RunFolder> folder;
  std::optional<checkpoint::Found> found;
  report::Page page;
  if (saves) {
    const Busy busy("resuming");
    found = open_folder(context, *job, existing, folder);
    if (folder) console.print(fmt::format("Saving to {}.\n", folder->path().string()));
    // The timeline takes some steps, so it gets a job of its own. Only one is in memory at a time.
    JobOptions again = std::exchange(job, nullptr)->beside(options);
    if (found) take_width(context, *found, again);
    page.timeline = measure_timeline(request.file, again);
    job = Job::load(request.file, again);
    resume(context, *job, found);
  }
  Executor executor = job->compile(job->compile_options());
  const double compile_seconds = watch.seconds();
  console.print(fmt::format("Training {} on {}{}. Compiled {} in {}.\n",
                            counted(job->model().summary().parameters, "parameter"),
                            context.place(), job->streams_data() ? ", with the data streamed" : "",
                            counted(executor.captures(), "graph"),
                            format_seconds(compile_seconds)));

  const int64_t first_step = job->steps();
  std::optional<Record> record;
  checkpoint::Scores scores;
  if (saves) {
    const Busy busy("reading the held-out rows");
    // The first rank's, since all must agree on which validation is the best.
    const std::string held_out = from_first_rank(job->communicator(), [&] {
      return checkpoint::held_out_checksum(job->dataset(), file.data.scale);
    });
    if (found) scores = scores_of(context, *job, held_out, *found);
    describe_run(context, executor, page);
    record.emplace(*job, folder ? &*folder : nullptr, std::move(page),
                   found ? std::optional(first_step) : std::nullopt, held_out);
  }
  const Outcome outcome = train(executor, console, steps, scores, record ? &*record : nullptr);

  std::optional<double> step_seconds;
  if (job->steps() > first_step)
    step_seconds = outcome.seconds / static_cast<double>(job->steps() - first_step);
  console.print(summary_of(outcome, job->steps(), step_seconds));
  const std::string saved = folder ? folder->manager().place_of(job->steps()).string() : "";
  if (folder) {
    if (!outcome.interrupted) folder->mark_ended();
    console.print(fmt::format("The checkpoint is {}, and the report {}.{}\n", saved,
                              (folder->path() / RunFolder::page_name).string(),
                              outcome.interrupted ? " Add --resume to go on." : ""));
    if (outcome.stopped_early) {
      console.print(
          fmt::format("The best one is {}.\n",
                      folder->manager().place_of(*outcome.scores.best_validation_step).string()));
    }
  }

  Json object = outcome_object(outcome, *job);
  object.update({{"step_us", step_seconds ? Json(*step_seconds * 1e6) : Json()},
                 {"compile_s", compile_seconds},
                 {"captures", executor.captures()},
                 {"resumed_from", found ? Json(first_step) : Json()},
                 {"notes", notes},
                 {"out", folder ? Json(folder->path().string()) : Json()},
                 {"checkpoint", folder ? Json(saved) : Json()}});
  object.update(context.place_object());
  console.answer(object);
  return outcome.interrupted ? interrupted : done;
}

}  // namespace stepgraph::cli
