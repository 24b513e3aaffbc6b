#include "stepgraph/executor/executor.h"

#include <chrono>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/executor/follow/follower.h"
#include "stepgraph/executor/profile.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/graphs/record/as_is.h"
#include "stepgraph/python/native/binding.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/job/job.h"

namespace stepgraph::python {
namespace {

using Tensors = std::vector<at::Tensor>;
using Seconds = std::chrono::duration<double>;

std::shared_ptr<Executor> from_yaml(const std::string& file, std::optional<c10::Device> device,
                                    std::vector<std::string> overrides,
                                    std::shared_ptr<Communicator> communicator,
                                    bool exclusive_weights) {
  JobOptions options{device, std::move(overrides), std::move(communicator)};
  options.exclusive_weights = exclusive_weights;
  return dropped_without_gil(
      released([&] { return std::make_shared<Executor>(Executor::from_yaml(file, options)); }));
}

// The comparisons that came closest to their bounds. A failure is an error.
std::vector<Comparison> passed(const VerifyReport& report) {
  if (report.failure) throw Error(describe(*report.failure));
  return report.worst;
}

py::dict state_dict(const Executor& self) {
  py::dict state;
  const auto whole = [&] { return self.job().whole_state_dict(); };
  for (const auto& [name, tensor] : released(whole)) state[name.c_str()] = tensor;
  return state;
}

void bind_results(py::module_& module) {
  py::class_<Replay>(module, "Replay")
      .def_property_readonly("outputs", &Replay::outputs)
      .def("wait", &Replay::wait)
      .def("synchronize", [](const Replay& self) { released([&] { self.synchronize(); }); })
      .def("done", &Replay::done, py::call_guard<py::gil_scoped_release>())
      .def("duration", [](const Replay& self) { return Seconds(self.duration()).count(); })
      .def("collectives", &Replay::collectives)
      .def("on_complete", [](const Replay& self, py::object hook) {
        self.on_complete(hook_for(std::move(hook)));
      });

  py::class_<Comparison>(module, "Comparison", "One kind of result, against eager's.")
      .def_readonly("what", &Comparison::what)
      .def_readonly("error", &Comparison::error)
      .def_readonly("bound", &Comparison::bound)
      .def_readonly("step", &Comparison::step)
      .def("__repr__", [](const Comparison& self) {
        return py::str("Comparison({}: error {:.3g}, bound {:.3g})")
            .format(self.what, self.error, self.bound);
      });

  py::class_<Evaluation>(module, "Evaluation", "The held-out rows of all ranks.")
      .def_readonly("rows", &Evaluation::rows)
      .def_readonly("loss", &Evaluation::loss)
      .def_readonly("accuracy", &Evaluation::accuracy);
}

void bind_step_calls(py::module_& module) {
  module.def("as_is", [](py::object function, const Tensors& tensors) {
    for (const at::Tensor& tensor : tensors) {
      if (Follower* follower = Follower::current()) follower->back_up(tensor);
    }
    const AsIsFunction run = as_is_function(std::move(function));
    return released([&] { return as_is(run, tensors); });
  });
  module.def("unobserved", [](const py::function& function) {
    const DispatchHook::Pause unseen;
    function();
  });
}

}  // namespace

void bind_executor(py::module_& module) {
  bind_results(module);
  bind_step_calls(module);
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Executor, std::shared_ptr<Executor>>(module, "Executor")
      .def_static("from_yaml", &from_yaml)
      .def("replay", [](Executor& self) { return released([&] { return self.replay(); }); })
      .def("verify",
           [](Executor& self, int64_t steps) {
             return passed(released([&] { return self.verify(steps); }));
           })
      .def("synchronize", [](Executor& self) { released([&] { self.synchronize(); }); })
      .def("whole_steps",
           [](Executor& self) { return released([&] { return self.whole_steps(); }); })
      .def("skipped_updates",
           [](const Executor& self) { return released([&] { return self.skipped_updates(); }); })
      .def("evaluate",
           [](const Executor& self) { return released([&] { return self.job().evaluate(); }); })
      .def("state_dict", &state_dict)
      .def("save",
           [](Executor& self, const std::string& folder) { released([&] { self.save(folder); }); })
      .def("load",
           [](Executor& self, const std::string& folder) { released([&] { self.load(folder); }); })
      .def("notes", [](const Executor& self) { return self.job().notes(); })
      .def("steps", [](const Executor& self) { return self.job().steps(); })
      .def("trace",
           [](Executor& self, size_t variant) {
             return released([&] { return to_trace(self.timeline(variant)); });
           })
      .def("profile",
           [](Executor& self, size_t variant) {
             return released([&] { return to_text(profile(self, variant)); });
           })
      .def("explain", &Executor::explain, no_gil)
      .def(
          "dot", [](const Executor& self, size_t variant) { return to_dot(self.plan(variant)); },
          no_gil)
      .def(
          "program",
          [](const Executor& self, size_t variant) { return to_text(self.plan(variant).program); },
          no_gil)
      .def("stats", &Executor::stats, no_gil)
      .def("captures", &Executor::captures, no_gil)
      .def("device", &Executor::device)
      .def("enable_timing", &Executor::enable_timing)
      .def("disable_timing", &Executor::disable_timing);
}

}  // namespace stepgraph::python
