#include "stepgraph/trainer/cli/train/record.h"

#include <fstream>

#include <c10/cuda/CUDACachingAllocator.h>
#include <unistd.h>

#include "stepgraph/collectives/common/busy.h"

namespace stepgraph::cli {
namespace {

constexpr double flush_seconds = 0.5;
constexpr double page_seconds = 60;
constexpr double mib = 1 << 20;

// Without the pages of mapped files, which the system takes back when it needs them.
double host_mib() {
  double size = 0;
  double resident = 0;
  double mapped = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> mapped;
  return (resident - mapped) * static_cast<double>(sysconf(_SC_PAGESIZE)) / mib;
}

double gpu_mib(c10::Device gpu) {
  const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(gpu.index());
  return static_cast<double>(stats.reserved_bytes[0].current) / mib;
}

}  // namespace

Record::Record(Job& job, const RunFolder* folder, report::Page page,
               std::optional<int64_t> saved_step, std::string held_out)
    : job_(job),
      folder_(folder),
      page_(std::move(page)),
      saved_step_(saved_step),
      held_out_(std::move(held_out)) {
  if (folder_ == nullptr) return;
  const Busy busy("writing the report");
  metrics_.emplace(folder_->path(), saved_step.value_or(-1));
  write_atomically(folder_->path() / RunFolder::trace_name, to_trace(page_.timeline));
  write_page();
}

void Record::log(report::Scalars scalars) {
  if (!metrics_) return;
  scalars.time = report::seconds_since_1970();
  if (std::exchange(wants_memory_, false)) {
    scalars.values.emplace_back("host_mib", host_mib());
    if (job_.device().is_cuda()) scalars.values.emplace_back("gpu_mib", gpu_mib(job_.device()));
  }
  metrics_->add(scalars);
}

void Record::tend() {
  if (!metrics_ || since_flush_.seconds() < flush_seconds) return;
  const Busy busy("writing the report");
  since_flush_ = {};
  wants_memory_ = true;
  if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    saving_.get();
  metrics_->flush();
  if (since_page_.seconds() >= page_seconds) write_page();
}

bool Record::save_is_due() const {
  const double minutes = job_.file().checkpoints.minutes;
  return minutes > 0 && since_save_.seconds() >= 60 * minutes;
}

void Record::save(const checkpoint::Scores& scores) {
  const Busy busy("saving a checkpoint");
  if (saving_.valid()) saving_.get();
  const auto tidy = [this, scores] {
    folder_->manager().tidy(job_.file().checkpoints.keep, scores.best_validation_step);
  };
  if (std::exchange(saved_step_, job_.steps()) == job_.steps()) {
    if (folder_ == nullptr) return;
    rescore(scores);
    tidy();
    return;
  }
  std::optional<checkpoint::Snapshot> snapshot = checkpoint::take_snapshot(job_);
  since_save_ = {};
  if (!snapshot) return;
  metrics_->flush();
  snapshot->manifest.scores = scores;
  snapshot->manifest.settings[checkpoint::held_out_setting] = held_out_;
  saving_ = std::async(std::launch::async, [tidy, place = folder_->manager().place_of(job_.steps()),
                                            taken = std::move(*snapshot)]() mutable {
    checkpoint::write(std::move(taken), place);
    tidy();
  });
}

// A run that is resumed at its last step validates again, perhaps on other rows.
void Record::rescore(const checkpoint::Scores& scores) const {
  const std::filesystem::path path =
      folder_->manager().place_of(job_.steps()) / checkpoint::manifest_name;
  checkpoint::Manifest manifest = checkpoint::parse_manifest(MappedFile(path).bytes(), path);
  if (manifest.scores == scores) return;
  manifest.scores = scores;
  manifest.settings[checkpoint::held_out_setting] = held_out_;
  write_atomically(path, to_text(manifest));
}

void Record::finish() {
  if (!metrics_) return;
  const Busy busy("saving a checkpoint");
  if (saving_.valid()) saving_.wait();  // the checkpoint has first claim on the disk
  metrics_->flush();
  write_page();
  if (saving_.valid()) saving_.get();
}

void Record::write_page() {
  write_atomically(folder_->path() / RunFolder::page_name, to_html(page_, metrics_->history()));
  since_page_ = {};
}

}  // namespace stepgraph::cli
