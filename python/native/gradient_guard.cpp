#include "stepgraph/executor/optim/gradient_guard.h"

#include "stepgraph/executor/optim/adopted.h"
#include "stepgraph/python/native/binding.h"

namespace stepgraph::python {

void bind_gradient_guard(py::module_& module) {
  using Number = std::optional<double>;
  py::class_<GradientGuard, std::shared_ptr<GradientGuard>>(module, "GradientGuard")
      .def(py::init([](std::shared_ptr<AdoptedOptimizer> optimizer, Number initial, double growth,
                       double backoff, int64_t growth_every, Number skip_above, Number clip) {
        GuardOptions options{.skip_above = skip_above, .clip = clip};
        if (initial) options.loss_scaling = {*initial, growth, backoff, growth_every};
        return std::make_shared<GradientGuard>(std::move(optimizer), options);
      }))
      .def("scaled", &GradientGuard::scaled)
      .def("update",
           [](const GradientGuard& self, const py::function& step) {
             return self.update([&](const at::Tensor& skip) { step(skip); });
           })
      .def("state", [](const GradientGuard& self) {
        py::dict state;
        for (const auto& [name, tensor] : self.state()) state[name.c_str()] = tensor;
        return state;
      });
}

}  // namespace stepgraph::python
