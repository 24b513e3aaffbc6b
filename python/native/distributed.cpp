#include "stepgraph/torch_compat/reducer.h"

#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "stepgraph/python/native/binding.h"

namespace stepgraph::python {

void bind_reducer(py::module_& module) {
  module.def("resting_state_of",
             [](const c10d::Reducer& reducer) { return py::bytes(resting_state_of(reducer)); });
  module.def("tensors_and_hooks_of", [](const c10d::Reducer& reducer) {
    return std::pair(tensors_of(reducer), hooks_of(reducer));
  });
}

}  // namespace stepgraph::python
