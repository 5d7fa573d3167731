// The module that Python sees. lightning_ringstrategy/_core.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <bit>

#include "group/communicator.h"
#include "group/descriptor_advice.h"
#include "python/caller.h"

namespace py = pybind11;
using namespace pybind11::literals;
using namespace ring;

namespace {

using Spans = std::vector<std::pair<std::uintptr_t, std::size_t>>;

Span to_span(std::uintptr_t address, std::size_t bytes) {
  return {reinterpret_cast<std::byte*>(address), bytes};
}

std::vector<Span> to_spans(const Spans& pairs) {
  std::vector<Span> spans;
  spans.reserve(pairs.size());
  for (const auto& [address, bytes] : pairs) spans.push_back(to_span(address, bytes));
  return spans;
}

// Records a wait, however it ends.
struct TimedWait {
  Communicator& group;
  const Work& work;
  Clock::time_point begin;

  ~TimedWait() {
    if (group.world().recorder().on() && !group.inherited()) group.record_wait(work, begin);
  }
};

// Waits without the GIL, coming back now and then to let Python run its signal handlers.
// torch's `options` are read only if the call takes a while, as that would slow a small one.
bool wait(Communicator& group, Work& work, std::optional<double> seconds, py::handle options = {}) {
  constexpr Seconds kSlice(0.05);
  if (work.done()) {
    python::show_notices(group.world());
    return group.wait(work, {});
  }
  using enum Communicator::Waiter;
  auto waiter = seconds ? Passing : Persistent;
  const auto start = Clock::now();
  const TimedWait timed{group, work, start};
  for (std::size_t slices = 1;; ++slices) {
    auto slice = kSlice;
    if (seconds) {
      slice = std::min<Seconds>(kSlice, Seconds(*seconds) - (Clock::now() - start));
      if (slice.count() <= 0) return false;
    }
    bool done;
    {
      const py::gil_scoped_release release;
      done = group.wait(work, std::chrono::ceil<Clock::duration>(slice), waiter);
    }
    python::show_notices(group.world());
    if (done) return true;
    try {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      if (options && slices == 1) {
        const auto timeout = options.attr("timeout").attr("total_seconds")().cast<double>();
        if (timeout > 0) group.limit(work, timeout);
      }
      if (!seconds && slices % 4 == 0) waiter = python::thread_is_alone() ? Alone : Persistent;
    } catch (const py::error_already_set& error) {
      // The caller's tensors may be freed as the exception unwinds.
      group.abandon(work,
                    "it was interrupted by " + error.type().attr("__name__").cast<std::string>());
      throw;
    }
  }
}

// A rank that leaves from `except` or `finally` tells the others why.
void close_group(Communicator& group, bool aborted) {
  if (group.inherited()) return;
  if (const auto reason = python::exception_in_hand()) group.world().note_exception(*reason, false);
  {
    const py::gil_scoped_release release;
    group.close(aborted);
  }
  python::show_notices(group.world());
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Fault& fault) {
    try {
      const py::object type =
          py::module_::import("lightning_ringstrategy.errors").attr(fault.type_name());
      py::set_error(type, type(python::text(fault.what()), fault.ranks));
    } catch (py::error_already_set& interruption) {
      // A pending signal's handler has run, as when Ctrl-C reached a peer just before this rank.
      interruption.restore();
    }
  }
}

// The commonest call goes round pybind11's dispatch, which is a twentieth of a small one's time.
PyObject* all_reduce(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  try {
    std::array<std::size_t, 4> numbers{};
    if (count != 4 && count != 5) throw std::invalid_argument("all_reduce takes four integers");
    std::transform(arguments, arguments + 4, numbers.begin(), PyLong_AsSize_t);
    if (PyErr_Occurred()) return nullptr;
    const auto [address, bytes, dtype, reduction] = numbers;
    auto& group = *static_cast<Communicator*>(PyCapsule_GetPointer(capsule, nullptr));
    const auto work = group.submit({.operation = Operation::AllReduce,
                                    .dtype = static_cast<DType>(dtype),
                                    .reduction = static_cast<Reduction>(reduction),
                                    .output = {to_span(address, bytes)}},
                                   false, python::source_line());
    wait(group, *work, std::nullopt, count == 5 ? arguments[4] : nullptr);
    Py_RETURN_NONE;
  } catch (const Fault&) {
    translate(std::current_exception());
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::invalid_argument& error) {
    py::set_error(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    py::set_error(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

py::object bind_all_reduce(const py::object& group) {
  static PyMethodDef method{"all_reduce",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(all_reduce)),
                            METH_FASTCALL, nullptr};
  const auto let_go = [](PyObject* capsule) { Py_DECREF(PyCapsule_GetContext(capsule)); };
  const py::capsule capsule(group.cast<Communicator*>(), nullptr, let_go);
  PyCapsule_SetContext(capsule.ptr(), group.inc_ref().ptr());
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, capsule.ptr()));
}

py::bytes gather_bytes(Communicator& group, const py::bytes& data, std::uint8_t purpose,
                       std::optional<double> timeout) {
  const auto span_of = [](const py::bytes& bytes) {
    return Span(reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr())),
                static_cast<std::size_t>(PyBytes_GET_SIZE(bytes.ptr())));
  };
  const Span own = span_of(data);
  const auto ranks = static_cast<std::size_t>(group.ranks());
  py::bytes joined(nullptr, own.size() * ranks);
  const auto work = group.submit({.operation = Operation::AllGather,
                                  .input = {own},
                                  .output = {span_of(joined)},
                                  .blocks = std::vector(ranks, own.size()),
                                  .timeout = timeout,
                                  .purpose = Purpose{purpose}},
                                 false, python::source_line());
  wait(group, *work, std::nullopt);
  return joined;
}

// A forked child has copies of the parent's locks and threads, which cannot be destroyed.
struct UnlessInherited {
  void operator()(auto* object) const {
    if (!object->inherited()) delete object;
  }
};
using CommunicatorHolder = std::unique_ptr<Communicator, UnlessInherited>;

template <class Enum>
py::dict codes_up_to(Enum last) {
  py::dict codes;
  for (int code = 0; code <= static_cast<int>(last); ++code) {
    codes[py::str(name_of(static_cast<Enum>(code)))] = code;
  }
  return codes;
}

void bind_enums(py::module_& module) {
  py::enum_<Operation>(module, "Operation")
      .value("ALL_REDUCE", Operation::AllReduce)
      .value("REDUCE", Operation::Reduce)
      .value("REDUCE_SCATTER", Operation::ReduceScatter)
      .value("ALL_GATHER", Operation::AllGather)
      .value("BROADCAST", Operation::Broadcast)
      .value("GATHER", Operation::Gather)
      .value("SCATTER", Operation::Scatter)
      .value("ALL_TO_ALL", Operation::AllToAll)
      .value("BARRIER", Operation::Barrier)
      .value("SEND", Operation::Send)
      .value("RECEIVE", Operation::Receive);
  py::enum_<Transport>(module, "Transport")
      .value("SHM", Transport::Shm)
      .value("TCP", Transport::Tcp);

  // Plain numbers by name: they are arguments of every call, and cheaper to pass than enums.
  module.attr("DTYPES") = codes_up_to(DType::Bytes);
  module.attr("REDUCTIONS") = codes_up_to(Reduction::Xor);
  module.attr("COMPRESSIONS") = codes_up_to(Compression::Int4);
  module.attr("PURPOSES") = codes_up_to(Purpose::Sparse);
}

void bind_recorder(py::module_& module) {
  py::class_<Recorder>(module, "Recorder")
      .def_static("now", [] { return Recorder::nanoseconds(Clock::now()); })
      .def("start", &Recorder::start, "capacity"_a)
      .def("stop", &Recorder::stop)
      .def("add", [](Recorder& self, std::int64_t kind, std::int64_t what, std::int64_t number,
                     std::int64_t begin, std::int64_t end,
                     std::int64_t bytes) { self.add({kind, what, 0, number, begin, end, bytes}); })
      .def("totals",
           [](const Recorder& self) {
             const auto [waited, bucket_waited, bucket_time, buckets, bytes, sent] = self.totals();
             return std::tuple(Recorder::nanoseconds(Clock::now()), waited, bucket_waited,
                               bucket_time, buckets, bytes, sent);
           })
      .def("take", [](Recorder& self) {
        const auto events = self.take();
        return py::bytes(reinterpret_cast<const char*>(events.data()),
                         events.size() * sizeof(Recorder::Event));
      });
}

void bind_set_up(py::module_& module) {
  py::class_<Listener>(module, "Listener")
      .def_static("local", &Listener::local, "name"_a)
      .def_static("adopt", &Listener::adopt, "fd"_a);

  py::class_<Path>(module, "Path")
      .def(py::init<std::string, int, std::string, bool, double>(), py::kw_only(), "address"_a,
           "port"_a = 0, "interface"_a = "", "pinned"_a = false, "speed"_a = 0.0);

  py::class_<Route>(module, "Route")
      .def(py::init([](int rank, std::string host, Transport transport, std::vector<Path> paths) {
             return Route{{rank, std::move(host)}, transport, std::move(paths)};
           }),
           py::kw_only(), "rank"_a, "host"_a, "transport"_a, "paths"_a);

  py::class_<World, std::shared_ptr<World>>(module, "World")
      .def(py::init([] { return std::shared_ptr<World>(new World, UnlessInherited()); }))
      .def(
          "open",
          [](World& self, int rank, std::vector<Route> routes, std::vector<int> order,
             const Token& token, std::string secret, double peer_timeout, double warn_after) {
            self.open({rank, std::move(routes), std::move(order), Seconds(peer_timeout),
                       Seconds(warn_after)},
                      token, std::move(secret));
          },
          py::kw_only(), "rank"_a, "routes"_a, "order"_a, "token"_a, "secret"_a, "peer_timeout"_a,
          "warn_after"_a)
      .def("listen", [](World& self, Listener& listener,
                        std::uint64_t group) { self.listen(std::move(listener), group); })
      .def_property_readonly("recorder", &World::recorder)
      .def(
          "arm_watchdog",
          [](World& self, std::uintptr_t thread, int signal, bool may_end) {
            self.arm_watchdog({std::bit_cast<pthread_t>(thread), signal, may_end});
          },
          py::kw_only(), "thread"_a, "signal"_a, "may_end"_a)
      .def_property_readonly("interrupts", &World::interrupts)
      .def_property_readonly("is_open", &World::is_open)
      .def("check", &World::check, py::kw_only(), "heeded"_a = true)
      .def("expect_alive", &World::expect_alive, "members"_a)
      .def(
          "announce_failure",
          [](World& self, const py::str& text) { self.note_exception(python::bytes(text), true); },
          "text"_a);

  py::class_<Geometry>(module, "Geometry")
      .def(py::init<std::size_t, std::size_t, std::size_t>(), py::kw_only(), "piece_bytes"_a,
           "slots"_a, "small_bytes"_a);
}

void bind_communicator(py::module_& module) {
  py::class_<Work, std::shared_ptr<Work>>(module, "Work")
      .def_property_readonly("done", &Work::done)
      .def_property_readonly("source", &Work::source)
      .def_property_readonly("findings", [](const Work& self) {
        std::vector<std::pair<int, std::size_t>> pairs;
        for (const auto& [rank, byte] : self.findings()) pairs.emplace_back(rank, byte);
        return pairs;
      });

  py::class_<Communicator, CommunicatorHolder>(module, "Communicator")
      .def(py::init([](std::shared_ptr<World> world, std::string name, std::uint64_t id, int rank,
                       std::vector<Route> routes, std::vector<std::vector<int>> lanes, Hosts hosts,
                       Geometry geometry, std::size_t shortcut_bytes, std::size_t window_bytes,
                       std::size_t streams, double timeout, double peer_timeout) {
             geometry.wide_slots = window_bytes / std::max<std::size_t>(geometry.piece_bytes, 1);
             geometry.streams = streams;
             const GroupConfig config{
                 std::move(name),
                 std::move(routes),
                 {rank, std::move(lanes), std::move(hosts), geometry, shortcut_bytes},
                 id,
                 timeout,
                 Seconds(peer_timeout)};
             return CommunicatorHolder(new Communicator(std::move(world), config));
           }),
           py::kw_only(), "world"_a, "name"_a, "id"_a, "rank"_a, "routes"_a, "lanes"_a, "hosts"_a,
           "geometry"_a, "shortcut_bytes"_a, "window_bytes"_a, "streams"_a, "timeout"_a,
           "peer_timeout"_a)
      .def(
          "submit",
          [](Communicator& self, Operation operation, std::uint8_t dtype, std::uint8_t reduction,
             int root, int tag, const Spans& input, const Spans& output,
             std::vector<std::size_t> blocks, std::optional<double> timeout, bool background,
             std::uint8_t purpose) {
            return self.submit(
                {operation, DType{dtype}, Reduction{reduction}, root, tag, to_spans(input),
                 to_spans(output), std::move(blocks), timeout, std::nullopt, Purpose{purpose}},
                background, python::source_line());
          },
          "operation"_a, "dtype"_a, "reduction"_a, "root"_a, "tag"_a, "input"_a, "output"_a,
          "blocks"_a, "timeout"_a, "background"_a, "purpose"_a = 0)
      .def("check",
           [](const Communicator& self, Operation operation, std::uint8_t dtype,
              std::uint8_t reduction, int root, const Spans& input, const Spans& output,
              std::vector<std::size_t> blocks) {
             check_request({operation, DType{dtype}, Reduction{reduction}, root, 0, to_spans(input),
                            to_spans(output), std::move(blocks)},
                           self.rank(), self.ranks());
           })
      .def("gather_bytes", &gather_bytes, "data"_a, "purpose"_a, "timeout"_a = py::none())
      .def("bind_all_reduce", &bind_all_reduce)
      .def(
          "average",
          [](Communicator& self, const Spans& spans, std::uint8_t dtype, std::uint8_t compression,
             std::pair<std::uintptr_t, std::size_t> residual) {
            return self.submit({.operation = Operation::AllReduce,
                                .dtype = DType{dtype},
                                .reduction = Reduction::Avg,
                                .output = to_spans(spans),
                                .gradient = Gradient{Compression{compression},
                                                     to_span(residual.first, residual.second)}},
                               true, python::source_line());
          },
          "spans"_a, "dtype"_a, "compression"_a, "residual"_a)
      .def(
          "wait",
          [](Communicator& self, Work& work, std::optional<double> seconds) {
            return wait(self, work, seconds);
          },
          "work"_a, "seconds"_a = py::none())
      .def("limit", &Communicator::limit, "work"_a, "timeout"_a)
      .def("set_timeout", &Communicator::set_timeout, "seconds"_a)
      .def("close", &close_group, py::kw_only(), "aborted"_a = false)
      .def_property_readonly("inherited", &Communicator::inherited);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(&translate);
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("KERNELS") = best_kernels().name;
  module.def("ask_if_alone", &python::ask_if_alone, "question"_a);
  module.def("look_past", &python::look_past, "prefixes"_a);
  module.def("end_process", &end_process, "why"_a);
  module.def("descriptor_advice", &descriptor_advice, py::kw_only(), "ranks"_a, "groups"_a,
             "cables"_a);
  module.def(
      "shortcut_rounds", [](std::size_t ranks) { return shortcut_rounds(ranks); }, "ranks"_a);
  python::bind_source(module);
  bind_enums(module);
  bind_recorder(module);
  bind_set_up(module);
  bind_communicator(module);
}
