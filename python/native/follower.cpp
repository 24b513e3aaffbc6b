// The follower, and what a followed step's patched torch calls.
#include "stepgraph/executor/follow/follower.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include "stepgraph/executor/follow/functional_update.h"
#include "stepgraph/executor/profile.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/python/native/binding.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/stopwatch.h"

namespace stepgraph::python {
namespace {

void without_gil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> no_gil;
  if (PyGILState_Check() != 0) no_gil.emplace();
  wait();
}

// An interrupt drops the work on the tape, so it only ends a long wait for other ranks.
py::object follow(Follower& self, const py::object& function,
                  const std::vector<at::Tensor>& arguments) {
  constexpr double patience = 2;
  py::object result;
  std::exception_ptr raised;
  const Stopwatch watch;
  HostHooks::Functions functions{.source = &users_line};
  if (!Communicator::all().empty())
    functions.interrupted = [&] { return watch.seconds() > patience && is_interrupted(raised); };
  const HostHooks hooks(std::move(functions));
  const auto at_return = c10::make_scope_exit(pause_collector_if_capturing);
  try {
    as_in_eager([&] { self.call([&] { result = function(); }, arguments); });
  } catch (...) {
    if (!raised) throw;
  }
  if (raised) std::rethrow_exception(raised);
  return result;
}

bool update(const std::string& kind, const std::vector<double>& settings,
            std::vector<at::Tensor> parameters, std::vector<at::Tensor> gradients,
            std::vector<std::vector<at::Tensor>> moments, std::vector<at::Tensor> steps,
            const std::optional<at::Tensor>& grad_scale,
            const std::optional<at::Tensor>& found_inf) {
  GroupUpdate group{
      .kind = &optimizer_kinds().at(kind),
      .parameters = std::move(parameters),
      .gradients = std::move(gradients),
      .moments = std::move(moments),
      .steps = std::move(steps),
      .options = {grad_scale.value_or(at::Tensor()), found_inf.value_or(at::Tensor())}};
  std::copy_n(settings.begin(), std::min<size_t>(settings.size(), device::Settings::count),
              group.settings.at);
  return as_in_eager([&] { return released([&] { return update_group(group); }); });
}

// CUDA tells an event's flags in no other way.
bool keeps_time(cudaEvent_t recorded) {
  float milliseconds = 0;
  const cudaError_t status = cudaEventElapsedTime(&milliseconds, recorded, recorded);
  if (status != cudaSuccess) static_cast<void>(cudaGetLastError());
  return status != cudaErrorInvalidResourceHandle;
}

// `call` makes the stream record `event`, or with None wait for one.
void order_streams_in_step(Follower& self, c10::Stream stream, const py::object& event,
                           const py::function& call) {
  if (!stream.device().is_cuda() || !self.can_order(c10::cuda::CUDAStream(stream))) {
    call();
    return;
  }
  {
    const DispatchHook::Suspend so_that_the_tape_waits;
    call();
  }
  auto* const recorded = reinterpret_cast<cudaEvent_t>(
      event.is_none() ? 0 : event.attr("cuda_event").cast<uintptr_t>());
  if (recorded != nullptr && keeps_time(recorded)) {
    call();  // after the tape, this time
  } else {
    self.note_order(c10::cuda::CUDAStream(stream), recorded, share(event));
  }
}

// Null outside a followed step, and inside one of its operators.
Follower* following() {
  return DispatchHook::sees_calls() ? Follower::current() : nullptr;
}

void bind_stats(py::module_& module) {
  py::class_<Reason>(module, "Reason", "A line that keeps a step from running faster.")
      .def_property_readonly("kind", [](const Reason& self) { return name_of(self.kind); })
      .def_readonly("line", &Reason::line)
      .def_readonly("what", &Reason::what)
      .def_readonly("advice", &Reason::advice)
      .def_readonly("calls", &Reason::calls)
      .def_readonly("seconds", &Reason::seconds)
      .def("__repr__", &Reason::str);
  py::class_<Stats>(module, "Stats", "How a step's calls have run.")
      .def_readonly("eager", &Stats::eager)
      .def_readonly("followed", &Stats::followed)
      .def_readonly("replayed", &Stats::replayed)
      .def_readonly("captures", &Stats::captures)
      .def_readonly("reasons", &Stats::reasons)
      .def("__repr__", &Stats::str);
}

}  // namespace

void bind_follower(py::module_& module) {
  Follower::set_while_waiting(&without_gil);
  bind_stats(module);
  py::class_<Follower, std::shared_ptr<Follower>>(module, "Follower")
      .def(py::init([](const py::kwargs& given) {
        return dropped_without_gil(std::make_shared<Follower>(options_of(given), true));
      }))
      .def("can_call", &Follower::can_call)
      .def("call", &follow)
      .def("allocate_storage",
           [](Follower& self, const at::Tensor& tensor) {
             return as_in_eager(
                 [&] { return released([&] { return self.allocate_storage(tensor); }); });
           })
      .def("free_storage", &Follower::free_storage)
      .def("enter_stream",
           [](Follower& self) { as_in_eager([&] { released([&] { self.enter_stream(); }); }); })
      .def("order_streams", &order_streams_in_step)
      .def("has_messages", [](Follower& self) { return self.stock_calls().has_messages(); })
      .def("with_handle",
           [](Follower& self, const py::function& call) {
             return self.with_handle([&] {
               call();
               return std::vector<at::Tensor>();
             });
           })
      .def("was_one_graph",
           [](const Follower& self) {
             return self.course().breaks == self.course().segments && self.course().segments <= 1;
           })
      .def("taped", [](const Follower& self) { return self.course().taped; })
      .def("waits", [](const Follower& self) { return self.course().waits; })
      .def("expect_other_order", &Follower::expect_other_order)
      .def("was_eager", [](const Follower& self) { return self.course().was_eager; })
      .def("note_unskipped",
           [](Follower& self, std::string line, std::string what, std::string advice,
              double seconds) {
             self.add_reason({Reason::Kind::stops_skipping, std::move(line), std::move(what),
                              std::move(advice), 1, seconds});
           })
      .def("take_warning", &Follower::take_warning)
      .def("stats", &Follower::stats)
      .def("device", &Follower::device)
      .def("enable_timing", [](Follower& self) { self.set_timing(true); })
      .def("disable_timing", [](Follower& self) { self.set_timing(false); })
      .def("synchronize", [](Follower& self) { released([&] { self.synchronize(); }); })
      .def("recover", [](Follower& self) { return released([&] { return self.recover().str(); }); })
      .def("whole_steps",
           [](Follower& self) { return released([&] { return self.whole_steps(); }); })
      .def("compare_ranks",
           [](Follower& self, bool is_last_call) {
             return released([&] { return self.compare_ranks(is_last_call); });
           })
      .def("start_from_first_rank",
           [](Follower& self) { released([&] { self.start_from_first_rank(); }); })
      .def("add_part",
           [](Follower& self, py::object function) {
             return self.add_part(as_is_function(std::move(function)));
           })
      .def("back_up", &Follower::back_up)
      .def("begin_rehearsal", &Follower::begin_rehearsal)
      .def("end_rehearsal",
           [](Follower& self) {
             std::vector<Comparison> all;
             for (const VerifyReport& report : released([&] { return self.end_rehearsal(); })) {
               if (report.failure) throw Error(describe(*report.failure));
               all.insert(all.end(), report.worst.begin(), report.worst.end());
             }
             return all;
           })
      .def("trace",
           [](Follower& self, size_t graph) {
             return released([&] { return to_trace(self.timeline(graph)); });
           })
      .def("profile",
           [](Follower& self, size_t graph) {
             return released([&] {
               return to_text(
                   profile(self.plan(graph), self.device(), std::array{self.timeline(graph)}));
             });
           })
      .def("explain", &Follower::explain)
      .def("dot", [](Follower& self, size_t graph) { return to_dot(self.plan(graph)); })
      .def("program",
           [](Follower& self, size_t graph) { return to_text(self.plan(graph).program); })
      .def("captures", [](const Follower& self) { return self.stats().captures; });

  module.def("following", &following, py::return_value_policy::reference);
  module.def("excuse_from_agreement", &excuse_from_agreement,
             py::call_guard<py::gil_scoped_release>());
  module.def("is_in_step", [] { return Follower::current() != nullptr; });
  module.def("update_group", &update);
  module.def("call_part", [](const std::vector<at::Tensor>& tensors, int64_t part) {
    std::vector<at::Tensor> results;
    as_in_eager([&] { released([&] { results = call_part(tensors, part); }); });
    return results;
  });
  module.def("stop_following", &Follower::stop_in_child);
}

}  // namespace stepgraph::python
