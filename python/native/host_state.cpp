// The Python values that a piece of host code can read, as they were when it was proven harmless.
// Dicts hold nearly all of them, and tell us when they change, so checking costs almost nothing.
#include <cstring>
#include <unordered_map>

#include "stepgraph/python/native/binding.h"

// It has to come after Python.h.
#include <structmember.h>

namespace stepgraph::python {
namespace {

// An equal number or text is as good as the same one.
bool is_as_good(PyObject* now, PyObject* then) {
  if (now == then) return true;
  if (now == nullptr || then == nullptr || Py_TYPE(now) != Py_TYPE(then)) return false;
  if (PyFloat_CheckExact(now))
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(now)) ==
           std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(then));
  if (PyLong_CheckExact(now) || PyUnicode_CheckExact(now) || PyBytes_CheckExact(now))
    return PyObject_RichCompareBool(now, then, Py_EQ) == 1;
  if (!PyTuple_CheckExact(now) || PyTuple_GET_SIZE(now) != PyTuple_GET_SIZE(then)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(now); ++i) {
    if (!is_as_good(PyTuple_GET_ITEM(now, i), PyTuple_GET_ITEM(then, i))) return false;
  }
  return true;
}

class HostState;

// The entries of a dict under some keys, or under all but some.
struct DictEntries {
  bool covers(PyObject* key) const {
    if (keys.is_none()) return true;
    return (PyUnicode_CheckExact(key) && PySet_Contains(keys.ptr(), key) == 1) != is_all_but;
  }

  template <typename Visit>
  void for_each(const Visit& visit) const {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) {
      if (covers(key)) visit(key, value);
    }
  }

  void take() {
    entries.clear();
    for_each([&](PyObject* key, PyObject* value) {
      entries.emplace_back(py::reinterpret_borrow<py::object>(key),
                           py::reinterpret_borrow<py::object>(value));
    });
  }

  // The key of an entry that differs, with what it held. The key is null if none does.
  std::pair<PyObject*, PyObject*> difference() const {
    std::pair<PyObject*, PyObject*> found;
    size_t next = 0;
    for_each([&](PyObject* key, PyObject* value) {
      if (found.first != nullptr) return;
      if (next == entries.size() || !is_as_good(key, entries[next].first.ptr())) {
        found = {key, nullptr};
      } else if (!is_as_good(value, entries[next].second.ptr())) {
        found = {key, entries[next].second.ptr()};
      }
      ++next;
    });
    if (found.first != nullptr || next == entries.size()) return found;
    return {entries[next].first.ptr(), entries[next].second.ptr()};
  }

  HostState* owner = nullptr;
  py::object dict;
  py::object keys;
  bool is_all_but = false;
  std::vector<std::pair<py::object, py::object>> entries;
  bool is_touched = false;
};

std::unordered_multimap<PyObject*, DictEntries*>& watched_dicts() {
  static auto* all = new std::unordered_multimap<PyObject*, DictEntries*>();
  return *all;
}

class HostState {
 public:
  HostState() = default;
  HostState(const HostState&) = delete;
  HostState& operator=(const HostState&) = delete;
  ~HostState() {
    for (DictEntries& own : dicts_) {
      auto [entry, end] = watched_dicts().equal_range(own.dict.ptr());
      while (entry->second != &own) ++entry;
      watched_dicts().erase(entry);
    }
  }

  void add_dict(py::object dict, py::object keys, bool is_all_but) {
    watch(dict.ptr());
    DictEntries& added =
        dicts_.emplace_back(DictEntries{this, std::move(dict), std::move(keys), is_all_but});
    added.take();
    watched_dicts().emplace(added.dict.ptr(), &added);
  }

  void add_items(const py::object& container) {
    items_.emplace_back(container, py::tuple(container));
  }
  void add_cell(const py::object& cell) {
    add_field(cell, reinterpret_cast<PyCellObject*>(cell.ptr())->ob_ref);
  }
  void add_call(py::object function, py::object value) {
    calls_.emplace_back(std::move(function), std::move(value));
  }

  // Returns false for a field that only a call can read.
  bool add_function_field(const py::object& function, const std::string& name) {
    using Own = PyFunctionObject;
    static const std::unordered_map<std::string, PyObject * Own::*> members{
        {"__code__", &Own::func_code},
        {"__defaults__", &Own::func_defaults},
        {"__kwdefaults__", &Own::func_kwdefaults},
        {"__name__", &Own::func_name},
        {"__qualname__", &Own::func_qualname},
        {"__module__", &Own::func_module}};
    const auto found = members.find(name);
    if (found == members.end()) return false;
    add_field(function, reinterpret_cast<Own*>(function.ptr())->*found->second);
    return true;
  }

  // One of the `__slots__` of its class. Returns what that holds, or None.
  py::object add_slot(const py::object& instance, const py::object& slot) {
    const auto* own = reinterpret_cast<PyMemberDescrObject*>(slot.ptr());
    if (!Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type) || own->d_member->type != T_OBJECT_EX ||
        PyObject_TypeCheck(instance.ptr(), own->d_common.d_type) == 0)
      throw py::type_error("That is no slot of this object.");
    add_field(instance, *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(instance.ptr()) +
                                                      own->d_member->offset));
    return fields_.back().value ? fields_.back().value : py::none();
  }

  // Of one that is written in Python.
  void add_class(const py::object& type) {
    const auto* own = reinterpret_cast<PyHeapTypeObject*>(type.ptr());
    for (PyObject* const* field : {&own->ht_type.tp_mro, &own->ht_name, &own->ht_qualname})
      add_field(type, *field);
  }

  // Its class and its dict can both be replaced. Returns that dict, or None.
  py::object add_instance(const py::object& instance) {
    classes_.emplace_back(instance, py::type::of(instance));
    auto fields =
        py::reinterpret_steal<py::object>(PyObject_GenericGetDict(instance.ptr(), nullptr));
    if (!fields) {
      PyErr_Clear();
      return py::none();
    }
    add_field(instance, *_PyObject_GetDictPtr(instance.ptr()));
    return fields;
  }

  bool holds() { return !change(); }

  // What holds a value that has changed, its key or None, and the old value or None.
  std::optional<py::tuple> change() {
    const auto found = [](py::handle holder, PyObject* key, PyObject* old) {
      return py::make_tuple(holder, py::handle(key != nullptr ? key : Py_None),
                            py::handle(old != nullptr ? old : Py_None));
    };
    for (; !touched_.empty(); touched_.pop_back()) {
      DictEntries& own = *touched_.back();
      if (const auto [key, old] = own.difference(); key != nullptr)
        return found(own.dict, key, old);
      own.is_touched = false;
    }
    for (const auto& [holder, place, value] : fields_) {
      if (*place != value.ptr() && !is_as_good(*place, value.ptr()))
        return found(holder, nullptr, value.ptr());
    }
    for (const auto& [instance, type] : classes_) {
      if (!py::type::handle_of(instance).is(type)) return found(instance, nullptr, type.ptr());
    }
    for (const auto& [container, items] : items_) {
      const auto now =
          py::reinterpret_steal<py::object>(PySequence_Fast(container.ptr(), "a container"));
      if (!now) throw py::error_already_set();
      if (PySequence_Fast_GET_SIZE(now.ptr()) != PyTuple_GET_SIZE(items.ptr()))
        return found(container, nullptr, nullptr);
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items.ptr()); ++i) {
        PyObject* old = PyTuple_GET_ITEM(items.ptr(), i);
        if (!is_as_good(PySequence_Fast_GET_ITEM(now.ptr(), i), old))
          return found(container, nullptr, old);
      }
    }
    for (const auto& [function, value] : calls_) {
      if (!is_as_good(function().ptr(), value.ptr())) return found(function, nullptr, value.ptr());
    }
    return std::nullopt;
  }

  // Takes its dicts as they are now.
  void renew() {
    for (DictEntries& own : dicts_) own.take();
  }

  // For Python's collector, since what it holds often holds its executor.
  int traverse(visitproc visit, void* arg) const {
    for (const DictEntries& own : dicts_) {
      Py_VISIT(own.dict.ptr());
      for (const auto& [key, value] : own.entries) {
        Py_VISIT(key.ptr());
        Py_VISIT(value.ptr());
      }
    }
    for (const Field& field : fields_) {
      Py_VISIT(field.holder.ptr());
      Py_VISIT(field.value.ptr());
    }
    for (const auto* pairs : {&classes_, &items_, &calls_}) {
      for (const auto& [first, second] : *pairs) {
        Py_VISIT(first.ptr());
        Py_VISIT(second.ptr());
      }
    }
    return 0;
  }

 private:
  struct Field {
    py::object holder;
    PyObject* const* place = nullptr;
    py::object value;
  };

  void add_field(const py::object& holder, PyObject* const& place) {
    fields_.push_back({holder, &place, py::reinterpret_borrow<py::object>(place)});
  }

#if PY_VERSION_HEX >= 0x030C0000
  static int on_change(PyDict_WatchEvent event, PyObject* dict, PyObject* key,
                       PyObject* /*value*/) {
    const bool has_key = event == PyDict_EVENT_ADDED || event == PyDict_EVENT_MODIFIED ||
                         event == PyDict_EVENT_DELETED;
    for (auto [entry, end] = watched_dicts().equal_range(dict); entry != end; ++entry) {
      DictEntries& own = *entry->second;
      if (own.is_touched || (has_key && !own.covers(key))) continue;
      own.is_touched = true;
      own.owner->touched_.push_back(&own);
    }
    return 0;
  }

  static void watch(PyObject* dict) {
    static const int watcher = PyDict_AddWatcher(&on_change);
    if (PyDict_Watch(watcher, dict) != 0) throw py::error_already_set();
  }
#else
  static void watch(PyObject* /*dict*/) {
    throw py::value_error("Watching a dict needs Python 3.12.");
  }
#endif

  std::deque<DictEntries> dicts_;
  std::vector<DictEntries*> touched_;
  std::vector<Field> fields_;
  std::vector<std::pair<py::object, py::object>> classes_;
  std::vector<std::pair<py::object, py::object>> items_;
  std::vector<std::pair<py::object, py::object>> calls_;
};

}  // namespace

void bind_host_state(py::module_& module) {
  const py::custom_type_setup with_collector([](PyHeapTypeObject* heap) {
    heap->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    heap->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      return py::detail::is_holder_constructed(self)
                 ? py::cast<const HostState&>(self).traverse(visit, arg)
                 : 0;
    };
  });
  py::class_<HostState>(module, "HostState", with_collector)
      .def(py::init<>())
      .def("add_dict", &HostState::add_dict)
      .def("add_items", &HostState::add_items)
      .def("add_cell", &HostState::add_cell)
      .def("add_call", &HostState::add_call)
      .def("add_function_field", &HostState::add_function_field)
      .def("add_slot", &HostState::add_slot)
      .def("add_class", &HostState::add_class)
      .def("add_instance", &HostState::add_instance)
      .def("holds", &HostState::holds)
      .def("change", &HostState::change)
      .def("renew", &HostState::renew);
}

}  // namespace stepgraph::python
