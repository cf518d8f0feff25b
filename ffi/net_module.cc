// afdep_jax._net: the transport between hosts. It is the only part that links to UCX, and takes docks from _cpu's type.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <thread>

#include "net/courier.h"
#include "net/post.h"
#include "net/transport.h"

namespace afd::net {
namespace {

namespace nb = nanobind;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Seconds = std::chrono::duration<double>;

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A transport as Python holds it, and then its courier. The thread shares both, and never touches a Python object.
struct OpenCourier {
  std::shared_ptr<Transport> transport = std::make_shared<Transport>();
  std::shared_ptr<Dock> dock;
  std::shared_ptr<Courier<Transport>> courier;
  std::future<void> ended;

  ~OpenCourier() {
    if (courier) courier->stop();
  }

  void start(bool spare_cores) {
    courier = std::make_shared<Courier<Transport>>(transport, dock, spare_cores);
    std::promise<void> end;
    ended = end.get_future();
    std::thread([courier = courier, end = std::move(end)]() mutable {
      pthread_setname_np(pthread_self(), "afdep courier");
      courier->run();
      courier.reset();
      end.set_value();
    }).detach();
  }

  // Some of UCX's fences block on a frozen peer. The thread is then left to free its things when it can.
  void close(double patience) {
    if (courier) courier->stop(), ended.wait_for(Seconds(patience));
    courier.reset(), transport.reset(), dock.reset();
  }
};

template <class Class, class WorkerOf>
void bind_worker(Class& bound, WorkerOf worker) {
  using Self = typename Class::Type;
  bound.def(nb::init<>())
      .def("address", [=](Self& self) { return to_bytes(worker(self).address()); })
      .def("connect",
           [=](Self& self, int peer, const nb::bytes& address) {
             const std::string copy = from_bytes(address);
             const nb::gil_scoped_release release;
             worker(self).connect(peer, copy);
           })
      .def("ways", [=](Self& self) { return worker(self).ways(); })
      .def("lost", [=](Self& self) { return worker(self).lost(); });
}

void bind_courier(nb::module_& m) {
  using Open = OpenCourier;
  nb::class_<Open> bound(m, "Courier");
  bind_worker(bound, [](Open& self) -> Worker& { return *self.transport; });
  bound
      .def("expose",
           [](Open& self, const DockHandle& handle) {
             self.dock = handle.dock;
             std::map<int, nb::bytes> berths;
             for (const auto& [peer, berth] : self.transport->expose(self.dock)) berths[peer] = to_bytes(berth);
             return berths;
           })
      .def("aim", [](Open& self, int peer, const nb::bytes& berth) { self.transport->aim(peer, from_bytes(berth)); })
      .def("start", &Open::start)
      .def("close", &Open::close, Unlocked())
      .def("rouse", [](Open& self) { self.courier->rouse(); })
      .def("drain", [](Open& self) { self.courier->drain(); })
      .def("drained", [](Open& self) { return self.courier->drained(); })
      .def("bytes_sent", [](Open& self) { return self.courier->bytes_sent(); })
      .def(
          "time_bare_puts",
          [](Open& self, int rounds, double patience) -> std::optional<double> {
            auto seconds = self.courier->time_bare_puts(rounds);
            if (seconds.wait_for(Seconds(patience)) != std::future_status::ready) return {};
            return seconds.get();
          },
          Unlocked());
}

void bind_post(nb::module_& m) {
  nb::class_<Post> bound(m, "Post");
  bind_worker(bound, [](Post& self) -> Worker& { return self; });
  bound.def("send", &Post::send)
      .def("wake", &Post::wake)
      .def("drain", &Post::drain)
      .def("drained", &Post::drained)
      .def("wait", [](Post& self, double seconds) {
        std::vector<std::string> messages;
        {
          const nb::gil_scoped_release release;
          messages = self.wait(seconds);
        }
        nb::list list;
        for (const std::string& message : messages) list.append(to_bytes(message));
        return list;
      });
}

}  // namespace
}  // namespace afd::net

NB_MODULE(_net, m) {
  using namespace afd::net;
  nb::set_leak_warnings(false);
  m.attr("SOURCE_SHA256") = AFD_SOURCE_SHA256;
  m.def("ucx_version", [] {
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    return std::tuple(major, minor, release);
  });
  m.def("registers_gpu_memory", registers_gpu_memory);
  bind_courier(m);
  bind_post(m);
}
