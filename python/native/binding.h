// What the bindings share: the GIL, Ctrl-C and the end of the interpreter.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "stepgraph/collectives/common/report.h"
#include "stepgraph/executor/common/options.h"
#include "stepgraph/support/host_hooks.h"

namespace stepgraph::python {

namespace py = pybind11;

/// Runs Python's signal handlers, and keeps what they raise in `raised`.
bool is_interrupted(std::exception_ptr& raised);

/// Runs `call` without the GIL. Ctrl-C ends its waits.
template <typename Call>
auto released(const Call& call) {
  std::exception_ptr raised;
  try {
    const py::gil_scoped_release no_gil;
    const HostHooks hooks({.interrupted = [&raised] { return is_interrupted(raised); }});
    return call();
  } catch (...) {
    if (raised) std::rethrow_exception(raised);
    throw;
  }
}

/// Runs `call`, whose errors from torch become the Python exceptions that they are in eager.
template <typename Call>
auto as_in_eager(const Call& call) {
  try {
    return call();
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
    throw py::error_already_set();
  }
}

CompileOptions options_of(const py::kwargs& given);

/// The user's line that is running. It takes the GIL.
std::string users_line();

/// Garbage may hold another executor or graph, and freeing that would break a capture. So Python
/// that is called in one pauses the collector, until it is next called outside one or returned to.
void pause_collector_if_capturing();
AsIsFunction as_is_function(py::object function);

/// A Python object that any thread may copy and drop.
using Shared = std::shared_ptr<py::object>;
Shared share(py::object object);

/// Runs `function(report)` on the hooks' thread, unless the interpreter has ended.
Hook hook_for(py::object function);
/// From now on no other thread touches Python.
void end_of_interpreter();

/// The same object, whose last owner lets go of the GIL first. Destructors wait for the GPU, and
/// for threads that may need the GIL.
template <typename T>
std::shared_ptr<T> dropped_without_gil(std::shared_ptr<T> owner) {
  if (!owner) return nullptr;
  T* const object = owner.get();
  return {object, [owner = std::move(owner)](T*) mutable {
            std::optional<py::gil_scoped_release> no_gil;
            if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) no_gil.emplace();
            owner.reset();
          }};
}

void bind_collectives(py::module_& module);
void bind_executor(py::module_& module);
void bind_follower(py::module_& module);
void bind_host_state(py::module_& module);
void bind_bypasses(py::module_& module);
void bind_parts(py::module_& module);
void bind_distributed(py::module_& module);
void bind_optimizer(py::module_& module);

}  // namespace stepgraph::python
