#include "stepgraph/graphs/run/arena.h"

#include <ATen/ops/empty.h>

#include "stepgraph/graphs/run/runner.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {

Segments Arena::segments() const {
  const auto bytes = [](const at::Tensor& block) { return block.numel(); };
  return {mapped(blocks_[value_region], bytes), mapped(blocks_[workspace_region], bytes)};
}

void Arena::grow(const MemoryPlan& plan) {
  for (const Region region : {value_region, workspace_region}) {
    for (size_t i = blocks_[region].size(); i < plan.segments[region].size(); ++i) {
      blocks_[region].push_back(
          at::empty({plan.segments[region][i]}, at::dtype(at::kByte).device(device_)));
    }
  }
}

void* Arena::address(const Place& place) const {
  return blocks_[place.region][place.segment].data_ptr<uint8_t>() + place.offset;
}

void Arena::poison() const {
  for (const at::Tensor& block : blocks_[value_region]) block.fill_(0xFF);
}

std::vector<void*> buffer_addresses(const Plan& plan, const Bindings& bindings,
                                    const Arena& arena) {
  std::vector<void*> addresses(plan.program.buffers.size());
  for (int id = 0; id < std::ssize(addresses); ++id) {
    if (!plan.program.is_temporary(id)) {
      addresses[id] = bindings.storages[id].mutable_data();
    } else if (const std::optional<Place>& place = plan.memory.buffers[id]) {
      addresses[id] = arena.address(*place);
    }
  }
  return addresses;
}

}  // namespace stepgraph
