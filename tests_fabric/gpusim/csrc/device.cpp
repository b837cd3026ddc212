// A simulated GPU for a CPU build of torch, whose "cuda" slots (hooks, guard, allocator, kernels) are all empty.
//
// Every kernel is the CPU's, and runs at once. What a real device would leave unfinished is tracked with vector clocks,
// so a missing wait is an error on every run instead of a wrong number on some.
// This file registers the parts with torch. They are headers, so that torch's own are compiled only once.
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <pthread.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/library.h>

#include "kernels.h"
#include "streams.h"

using namespace gpusim;

// The factor of a PREMUL_SUM reduction, which Python cannot read.
static void premultiplier(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  auto op = torch::jit::pop(*stack).toCustomClass<c10d::ReduceOp>();
  auto* extra = static_cast<c10d::PreMulSumSupplement*>(op->supplement_.get());
  torch::jit::push(*stack, extra ? extra->double_factor : 1.0);
}

// Call this before `import torch`, which looks for CUDA's hooks once and remembers.
extern "C" void gpusim_install(int as_cuda, int count) {
  TYPE = as_cuda ? at::kCUDA : at::kPrivateUse1;
  KEY = as_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::PrivateUse1;
  device_count = std::min(count, MAX_DEVICES);
  pthread_atfork([] { sim.mutex.lock(); }, [] { sim.mutex.unlock(); },
                 [] {
                   sim.mutex.unlock();
                   bad_fork = sim.touched;
                 });
  c10::impl::DeviceGuardImplRegistrar(TYPE, new Guard);
  c10::SetAllocator(TYPE, &device_memory);
  if (as_cuda)
    at::CUDAHooksRegistry()->Register("CUDAHooks", [](auto) { return std::make_unique<CUDAHooks>(); });
  else
    at::RegisterPrivateUse1HooksInterface(new OtherHooks);

  using torch::Library, torch::CppFunction;
  (new Library(Library::IMPL, "_", KEY, __FILE__, __LINE__))
      ->fallback(CppFunction::makeFromBoxedFunction<run_on_cpu>());
  auto& aten = *new Library(Library::IMPL, "aten", KEY, __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("copy_", copy_);
  aten.impl("resize_", resize_).impl("set_.source_Storage_storage_offset", set_);
  aten.impl("set_.source_Storage", at::native::set_).impl("set_.source_Tensor", at::native::set_tensor_);
  aten.impl("set_", [](Tensor& t) -> Tensor& { return t.set_(t.new_empty({0})); });
  aten.impl("as_strided", at::native::as_strided_tensorimpl).impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias).impl("unfold", at::native::unfold);
  aten.impl("view_as_real", at::native::view_as_real).impl("view_as_complex", at::native::view_as_complex);
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("record_stream", [](Tensor& t, Stream on) { record_stream(t.storage().data(), on, true); });

  // What the Python half of the simulator calls, as torch.ops.gpusim.*
  auto& own = *new Library(Library::DEF, "gpusim", std::nullopt, __FILE__, __LINE__);
  own.def("host_view", [](const Tensor& t, bool writes, std::string op) {
    touch(t, t.device().index(), writes, op);
    return host_view(t);
  });
  own.def("resize_storage", [](const Tensor& t, int64_t size) { resize_storage(t.storage(), size); });
  own.def("generator", [](int64_t device) { return default_generator(device); });
  own.def("premultiplier(Any op) -> float", CppFunction::makeFromBoxedFunction<premultiplier>());
  own.def("hold_for_stream", [](const Tensor& t, Stream on) { record_stream(t.storage().data(), on); });
  own.def("pinned_bytes", [] { return sim.pinned; });
  own.def("touched", [] { return sim.touched; });
  own.def("sync_mode", [](int64_t mode) { return mode < 0 ? sim.sync_mode.load() : sim.sync_mode.exchange(mode); });
}
