#include <torch/optim/optimizer.h>

#include "stepgraph/support/mapped.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph {

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const OptimizerSpec& spec,
                                                        const std::vector<ParameterGroup>& groups) {
  std::vector<std::vector<at::Tensor>> tensors(groups.size());
  std::vector<OptimizerKind::Group> made(groups.size());
  for (size_t i = 0; i < groups.size(); ++i) {
    tensors[i] = mapped(groups[i].parameters, &NamedTensor::tensor);
    const GroupSettings& given = groups[i].settings;
    made[i] = {&tensors[i], {{given.lr, given.weight_decay}}};
    double* own = &made[i].settings.at[device::Settings::own];
    for (const auto& setting : spec.kind->settings)
      own = std::ranges::copy(given.own.at(setting.key), own).out;
  }
  return spec.kind->make(made);
}

}  // namespace stepgraph
