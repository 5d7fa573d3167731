// The calling Python code's source line, exception and warnings. All of it needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <unordered_map>

#include "group/call_tracker.h"
#include "group/world.h"

namespace ring::python {

namespace py = pybind11;

// Text crosses the wire as UTF-8, and may be cut anywhere or hold lone surrogates.
inline py::str text(std::string_view utf8) {
  return py::bytes(utf8).attr("decode")("utf-8", "replace");
}

inline std::string bytes(const py::str& text) {
  return py::bytes(text.attr("encode")("utf-8", "backslashreplace"));
}

class Files {
 public:
  // Never destroyed: calls in flight point into it, and it must not outlive the interpreter.
  static Files& all() {
    static Files* const files = new Files;
    return *files;
  }

  // Null for a library's file.
  const std::string* name_of(PyObject* path) {
    const auto [entry, fresh] = by_path_.try_emplace(path);
    if (!fresh) return entry->second;
    Py_INCREF(path);  // so that its address stays its own
    const std::string whole = bytes(py::reinterpret_borrow<py::str>(path));
    const auto holds_it = [&](const std::string& prefix) { return whole.starts_with(prefix); };
    if (std::ranges::any_of(libraries, holds_it)) return nullptr;
    return by_path_[path] = &*names_.insert(whole.substr(whole.rfind('/') + 1)).first;
  }

  std::vector<std::string> libraries;

 private:
  std::unordered_map<PyObject*, const std::string*> by_path_;
  std::set<std::string> names_;
};

inline void look_past(std::vector<std::string> prefixes) {
  Files::all().libraries = std::move(prefixes);
}

// Python finds a line by reading its code's table from the start, so recent answers are kept.
inline int line_of(PyFrameObject* frame, PyCodeObject* code) {
  struct Known {
    PyCodeObject* code;  // held, so that its address stays its own
    int instruction;
    int line;
  };
  static std::array<Known, 61> recent{};
#if PY_VERSION_HEX >= 0x030B0000
  const int instruction = PyFrame_GetLasti(frame);
#else
  const int instruction = frame->f_lasti;
#endif
  const auto key = reinterpret_cast<std::uintptr_t>(code) + static_cast<unsigned>(instruction);
  Known& known = recent[key % recent.size()];
  if (known.code != code || known.instruction != instruction) {
    Py_INCREF(code);
    const Known old = std::exchange(known, {code, instruction, PyFrame_GetLineNumber(frame)});
    Py_XDECREF(old.code);
  }
  return known.line;
}

// For a thread that makes calls on another's behalf, and so has no line of its own.
inline thread_local Source adopted_source;

// The innermost line that is not in a library.
inline Source source_line(PyFrameObject* innermost = PyEval_GetFrame()) {
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(innermost));
  while (auto* const frame = reinterpret_cast<PyFrameObject*>(held.ptr())) {
    PyCodeObject* const code = PyFrame_GetCode(frame);
    Py_DECREF(code);  // the frame holds it
    if (const std::string* file = Files::all().name_of(code->co_filename)) {
      return {file, line_of(frame, code)};
    }
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return adopted_source;
}

inline void bind_source(py::module_& module) {
  py::class_<Source>(module, "Source")
      .def(py::init([](py::handle frame) {
        if (!PyFrame_Check(frame.ptr())) throw py::type_error("a Source takes a frame");
        return source_line(reinterpret_cast<PyFrameObject*>(frame.ptr()));
      }))
      .def("adopt", [](const Source& self) { adopted_source = self; })
      .def("__str__", [](const Source& self) {
        return text(self.file ? *self.file + ":" + std::to_string(self.line) : "");
      });
}

inline py::handle& alone_question() {
  static py::handle question;  // never released, as it must not outlive the interpreter
  return question;
}

inline void ask_if_alone(py::function question) { alone_question() = question.release(); }

inline bool thread_is_alone() { return alone_question() && alone_question()().cast<bool>(); }

inline std::optional<std::string> exception_in_hand() {
  py::object type, error, trace;
  PyErr_GetExcInfo(&type.ptr(), &error.ptr(), &trace.ptr());
  if (!error || error.is_none()) return std::nullopt;
  return bytes(py::module_::import("lightning_ringstrategy.errors").attr("summary")(error));
}

// A filter that makes warnings errors must not unwind a call that is still running.
inline void show_notices(World& world) {
  if (!world.notices().any() || world.inherited()) return;
  for (const std::string& notice : world.notices().take()) {
    if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", notice.c_str()) != 0) {
      PyErr_WriteUnraisable(nullptr);
    }
  }
  if (const std::string wait = world.notices().take_long_wait(); !wait.empty()) {
    PySys_FormatStderr("%s", wait.c_str());
  }
}

}  // namespace ring::python
