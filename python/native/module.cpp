#include "stepgraph/collectives/communicator.h"
#include "stepgraph/collectives/engine/engine.h"
#include "stepgraph/python/native/binding.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/scope.h"

namespace stepgraph::python {
namespace {

template <typename Type>
void translate_to(const py::module_& errors, const char* name) {
  static const py::handle python_type = py::object(errors.attr(name)).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Type& error) {
      if constexpr (std::is_same_v<Type, c10::Error>) {
        py::set_error(python_type, error.what_without_backtrace());
      } else {
        py::set_error(python_type, error.what());
      }
    }
  });
}

// Holds an object until a `with` ends. A traceback can keep a Python object alive long after that.
struct Block {
  std::shared_ptr<void> held;
};

void shut_down(bool in_a_hurry) {
  const py::gil_scoped_release no_gil;
  for (const auto& communicator : Communicator::all()) communicator->engine().shut_down(in_a_hurry);
  end_of_interpreter();
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::module_ errors = py::module_::import("stepgraph.errors");
  // The last is tried first.
  translate_to<c10::Error>(errors, "Error");
  translate_to<Error>(errors, "Error");
  translate_to<InputError>(errors, "InputError");
  translate_to<CompileError>(errors, "CompileError");
  translate_to<CudaError>(errors, "CudaError");
  translate_to<OutOfMemoryError>(errors, "OutOfMemoryError");
  translate_to<CollectiveError>(errors, "CollectiveError");

  bind_collectives(module);
  bind_optimizer(module);
  bind_executor(module);
  bind_follower(module);
  bind_host_state(module);
  bind_parts(module);
  bind_distributed(module);
  bind_bypasses(module);
  py::class_<Block>(module, "Block")
      .def("__enter__", [](const Block&) {})
      .def("__exit__", [](Block& self, const py::args&) { self.held.reset(); });
  module.def("scope", [](const std::string& name) { return Block{std::make_shared<Scope>(name)}; });
  module.def("busy", [](const std::string& work) { return Block{std::make_shared<Busy>(work)}; });
  module.def("has_communicator", [] { return Communicator::oldest_own() != nullptr; });
  module.def("shut_down", &shut_down);
}

}  // namespace stepgraph::python
