// Checks, before each replay, that what a step read from Python is still what it was.
#include <cstring>
#include <vector>

#include "stepgraph/executor/compiler/signature.h"
#include "stepgraph/python/native/binding.h"

namespace stepgraph::python {
namespace {

Py_ssize_t place_in(PyObject* dictionary, PyObject* key) {
  PyObject* found = nullptr;
  for (Py_ssize_t at = 0, next = 0; PyDict_Next(dictionary, &next, &found, nullptr) != 0;
       at = next) {
    if (found == key) return at;
  }
  return 0;
}

struct Guard {
  // As guards.Access numbers them.
  enum class Access : uint8_t { item, index, cell, attribute, length, bytes, contains, call };

  Access access;
  bool by_value;
  PyObject* holder;
  PyObject* key;
  PyObject* expected;
  Py_ssize_t number = 0;  // the length, the index, or where the item lay in its dict

  bool is_expected(PyObject* found) const {
    if (found == expected) return true;
    if (found == nullptr || !by_value || Py_TYPE(found) != Py_TYPE(expected)) return false;
    return PyObject_RichCompareBool(found, expected, Py_EQ) == 1;
  }

  bool has_same_bytes() const {
    Py_buffer buffer;
    if (PyObject_GetBuffer(holder, &buffer, PyBUF_SIMPLE) != 0) return false;
    const bool same = buffer.len == PyBytes_Size(expected) &&
                      std::memcmp(buffer.buf, PyBytes_AsString(expected), buffer.len) == 0;
    PyBuffer_Release(&buffer);
    return same;
  }

  bool holds() const {
    const auto is_new_expected = [&](PyObject* found) {
      return is_expected(py::reinterpret_steal<py::object>(found).ptr());
    };
    switch (access) {
      case Access::item: {
        // Looking where it was saves hashing and probing.
        PyObject* found = nullptr;
        PyObject* found_key = nullptr;
        Py_ssize_t at = number;
        const bool is_there = PyDict_Next(holder, &at, &found_key, &found) != 0 && found_key == key;
        return is_expected(is_there ? found : PyDict_GetItemWithError(holder, key));
      }
      case Access::index:
        return is_expected(PyList_GetItem(holder, number));
      case Access::cell:
        return is_expected(PyCell_GET(holder));
      case Access::attribute:
        return is_new_expected(PyObject_GetAttr(holder, key));
      case Access::length:
        return (PyDict_Check(holder) ? PyDict_GET_SIZE(holder) : PyObject_Length(holder)) == number;
      case Access::contains:
        return (PyDict_Contains(holder, key) == 1) == (expected == Py_True);
      case Access::call:
        return is_new_expected(PyObject_CallObject(holder, key));
      case Access::bytes:
        break;
    }
    return has_same_bytes();
  }
};

class Guards {
 public:
  // It borrows the objects, so that the garbage collector sees every reference. The caller keeps
  // `guards`, unchanged, for as long as this lives.
  explicit Guards(const py::list& guards) {
    using Access = Guard::Access;
    for (const py::handle entry : guards) {
      const auto fields = entry.cast<py::tuple>();
      Guard guard{static_cast<Access>(fields[0].cast<int>()), entry.attr("by_value").cast<bool>(),
                  fields[1].ptr(), fields[2].ptr(), fields[3].ptr()};
      if (guard.access == Access::index) guard.number = fields[2].cast<Py_ssize_t>();
      if (guard.access == Access::length) guard.number = fields[3].cast<Py_ssize_t>();
      if (guard.access == Access::item) guard.number = place_in(guard.holder, guard.key);
      guards_.push_back(guard);
    }
  }

  // Its index, or -1.
  int first_broken() const {
    for (int i = 0; i < std::ssize(guards_); ++i) {
      if (guards_[i].holds()) continue;
      PyErr_Clear();
      return i;
    }
    return -1;
  }

 private:
  std::vector<Guard> guards_;
};

}  // namespace

void bind_guards(py::module_& module) {
  py::class_<Guards>(module, "Guards")
      .def(py::init<const py::list&>())
      .def("first_broken", &Guards::first_broken);

  // Python keeps the guards alive.
  py::class_<Selector>(module, "Selector")
      .def(py::init())
      .def("add",
           [](Selector& self, const py::tuple& tensors, size_t variant, const Guards& guards) {
             self.add(signature_of(inputs_of(tensors)), variant,
                      [&guards] { return guards.first_broken() < 0; });
           })
      .def("find", [](const Selector& self,
                      const py::tuple& tensors) { return self.find(inputs_of(tensors)); })
      .def("find_unguarded",
           [](const Selector& self, const py::tuple& tensors) {
             return self.find_unguarded(inputs_of(tensors));
           })
      .def("explain", [](const Selector& self, const py::tuple& tensors,
                         const std::vector<std::string>& names) {
        return self.explain(inputs_of(tensors), names);
      });
}

}  // namespace stepgraph::python
