// The members of Executor that are about step files.
#include "stepgraph/collectives/common/busy.h"
#include "stepgraph/trainer/job/checkpoint.h"

namespace stepgraph {

Executor Executor::from_yaml(const std::filesystem::path& file) {
  return from_yaml(file, {});
}

Executor Executor::from_yaml(const std::filesystem::path& file, const JobOptions& options) {
  const std::shared_ptr<Job> job = Job::load(file, options);
  return job->compile(job->compile_options());
}

Job& Executor::job() const {
  auto* job = dynamic_cast<Job*>(batch_source());
  if (job == nullptr) throw Error("This executor did not come from a step file, so it has no job.");
  return *job;
}

void Executor::save(const std::filesystem::path& folder) {
  between_replays([&] {
    const Busy busy("saving a checkpoint");
    checkpoint::save(job(), folder);
    return false;
  });
}

void Executor::load(const std::filesystem::path& folder) {
  between_replays([&] {
    const Busy busy("loading a checkpoint");
    return checkpoint::restore(job(), folder).inputs_moved;
  });
}

}  // namespace stepgraph
