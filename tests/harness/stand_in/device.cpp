// What torch needs in C++ of a device: memory, and a guard. Streams and kernels are in Python.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <map>
#include <mutex>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;

// Calls the method of that name in streams.py.
long (*python)(const char* name, long first, long second);

thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};
std::atomic<c10::StreamId> last_stream = 0;

Device resolved(Device device) {
  return device.has_index() ? device : Device(kType, current_device);
}
Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, resolved(device), id);
}
long number(const Stream& stream) { return stream.id() * kDevices + stream.device_index(); }
long number(void* event) { return reinterpret_cast<long>(event); }

struct Memory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (data) std::memset(data, 0xFF, bytes);  // NaN, for whoever reads it unwritten
    return {data, data, c10::free_cpu, Device(kType, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

struct PinnedMemory : Memory {
  static inline std::mutex mutex;
  static inline std::map<const void*, size_t, std::greater<>> blocks;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::lock_guard lock(mutex);
    blocks[data] = bytes;
    return {data, data, release, Device(c10::kCPU)};
  }
  static void release(void* data) {
    const std::lock_guard lock(mutex);
    blocks.erase(data);
    c10::free_cpu(data);
  }
  static bool holds(const void* data) {
    const std::lock_guard lock(mutex);
    const auto block = blocks.lower_bound(data);
    return block != blocks.end() && data < static_cast<const char*>(block->first) + block->second;
  }
} pinned_memory;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kType, current_device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "there is no ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = resolved(device).index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_streams[resolved(device).index()]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override {
    return stream_on(device, ++last_stream);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    const auto before = std::exchange(current_streams[stream.device_index()], stream.id());
    return stream_on(stream.device(), before);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(python("record", number(stream), 0));
  }
  void block(void* event, const Stream& stream) const override {
    python("block", number(event), number(stream));
  }
  bool queryEvent(void* event) const override { return python("query", number(event), 0); }
  void synchronizeEvent(void* event) const override { python("wait", number(event), 0); }
  void synchronizeStream(const Stream& stream) const override {
    python("wait", python("record", number(stream), 0), 0);
  }
  void synchronizeDevice(DeviceIndex) const override { python("wait_for_all", 0, 0); }
};

c10::DeviceGuard allocating(std::optional<Device> device, std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(dtype != at::kDouble || python("has_float64", 0, 0), "it has no float64");
  return c10::DeviceGuard(device.value_or(Device(kType)));
}

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const auto guard = allocating(device, dtype);
  return at::detail::empty_generic(size, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  const auto guard = allocating(device, dtype);
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

extern "C" void install(decltype(python) callback) {
  python = callback;
  c10::SetAllocator(kType, &memory);
  c10::impl::DeviceGuardImplRegistrar{kType, new Guard};
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}
