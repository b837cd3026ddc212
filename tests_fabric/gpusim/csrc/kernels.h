// The kernels. `run_on_cpu` serves nearly every operator: it checks the arguments' devices, records their use, and runs
// the CPU's kernel on the same memory. Allocation, resizing and copies have kernels of their own.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"
#include "random.h"

namespace gpusim {
template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const std::vector<IValue> given(stack->begin() + first, stack->end());

  // The operation runs on the first device that its arguments name.
  std::optional<Device> device;
  for (auto& value : given) {
    if (value.isDevice() && !device) device = value.toDevice();
    map_tensors(value, [&](const Tensor& t) {
      if (!device && !t.is_cpu()) device = t.device();
      return t;
    });
  }
  c10::OptionalDeviceGuard guard(device);
  const Device here(TYPE, current_device);

  // Replace each device tensor with a CPU tensor over the same memory.
  std::map<c10::StorageImpl*, c10::Storage> storages;  // shared, so that the kernel sees which arguments overlap
  std::vector<std::pair<Tensor, Tensor>> written;
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  for (size_t i = 0; i < count; i++) {
    const auto& argument = schema.arguments()[i];
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    IValue& slot = (*stack)[first + i];
    if (slot.isDevice()) slot = Device(at::kCPU);
    if (argument.name() == "generator") {
      draws = false;
      slot = next_draw(slot.isNone() ? default_generator(here.index()) : slot.toGenerator());
    }
    slot = map_tensors(slot, [&](const Tensor& t) {
      // CUDA also accepts CPU tensors as scalars and as indices.
      const bool scalar = given[i].isTensor() && !t.dim();
      const bool indices = given[i].isOptionalTensorList();
      if (t.is_cpu() && !writes && (scalar || indices)) return t;
      TORCH_CHECK(t.device() == here, "Expected all tensors to be on the same device, but found at least two devices, ",
                  here, " and ", t.device(), "! (argument ", argument.name(), " of ", name, ")");
      touch(t, here.index(), writes, name);
      auto& storage = storages.try_emplace(t.storage().unsafeGetStorageImpl(), host_storage(t)).first->second;
      Tensor view = tensor_over(storage, c10::DispatchKey::CPU, t);
      if (writes) written.emplace_back(t, view);
      return view;
    });
  }

  // On a GPU, the host must wait for a result that it reads, or whose size depends on the data.
  static const std::set<std::string> sized_by_data = {
      "aten::nonzero",  "aten::masked_select", "aten::bincount",          "aten::_unique",
      "aten::_unique2", "aten::unique_dim",    "aten::unique_consecutive"};
  if (op.hasTag(at::Tag::data_dependent_output) || sized_by_data.count(name)) synchronize(lane_now(here.index()), name);

  {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset);
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor before = draws ? host.get_state() : Tensor();  // dropout takes no generator
    // CUDA loads a 0-dim factor that is on the device in the other operand's dtype, where the CPU keeps it in fp32.
    static const std::set<std::string> scaling = {"aten::mul", "aten::mul_", "aten::div", "aten::div_"};
    if (scaling.count(name) && given[0].isTensor() && given[1].isTensor()) {
      const Tensor &values = given[0].toTensor(), &factor = given[1].toTensor();
      if (values.dim() && c10::isReducedFloatingType(values.scalar_type()) && !factor.dim() && !factor.is_cpu() &&
          !factor.is_complex())
        (*stack)[first + 1] = (*stack)[first + 1].toTensor().to(values.scalar_type());
    }
    if (draws) host.set_state(next_draw(default_generator(here.index())).get_state());
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    if (draws) host.set_state(before);
  }

  for (auto& [t, view] : written) {  // the kernel may have resized an `out`
    if (view.storage().data() != on_host(t.storage().data())) {
      resize_storage(t.storage(), view.storage().nbytes());
      device_memory.copy_data(t.storage().mutable_data(), view.storage().data(), view.storage().nbytes());
    }
    if (t.sizes() == view.sizes() && t.strides() == view.strides()) continue;
    t.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
    touch(t, here.index(), true, name);
  }

  // Return arguments that were changed in place as they were given, and move new results to the device.
  for (size_t r = 0; r < schema.returns().size(); r++) {
    IValue& slot = (*stack)[first + r];
    if (auto* alias = schema.returns()[r].alias_info()) {
      TORCH_CHECK_NOT_IMPLEMENTED(alias->isWrite(), "gpusim lacks the view ", name);
      for (size_t i = 0; i < count; i++)
        if (auto* its = schema.arguments()[i].alias_info(); its && *its == *alias) slot = given[i];
      continue;
    }
    slot = map_tensors(slot, [&](const Tensor& result) {
      Tensor t = tensor_over(c10::Storage({}, result.storage().nbytes(), &device_memory, true), KEY, result);
      if (t.numel()) device_memory.copy_data(t.storage().mutable_data(), result.storage().data(), t.storage().nbytes());
      touch(t, here.index(), true, name);
      return t;
    });
  }
}

// Until the host waits, pinned memory that the device is filling holds NaN, and what it is reading must not change.
Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_same(from)) return to;
  if (from._is_zerotensor()) return to.zero_();
  const int device = (from.is_cpu() ? to : from).device().index();
  const Tensor* host = nullptr;
  if (from.is_cpu()) host = &from;
  if (to.is_cpu()) host = &to;
  // Between two devices, torch makes their current streams wait for each other.
  const bool across = !host && to.device() != from.device();
  std::shared_ptr<Block> pinned;
  if (Lock lock(sim.mutex); host && host->numel() && (pinned = block_at(host->storage().data())))
    finish_transfers([&](const Transfer& one) { return one.block == pinned; });
  else if (across)
    merge(clock_of(lane_now(device)), clock_of(lane_now(to.device().index())));
  if (!from.is_cpu()) touch(from, device, false, "aten::copy_");
  if (!to.is_cpu()) touch(to, device, true, "aten::copy_");
  if (Lock lock(sim.mutex); across) merge(clock_of(lane_now(to.device().index())), clock_of(lane_now(device)));
  host_view(to).copy_(host_view(from));
  if (!host || !to.numel()) return to;
  if (!non_blocking || (to.is_cpu() && !pinned)) {
    synchronize(lane_now(device), to.is_cpu() ? "copy to the host" : "blocking copy to the device");
  } else if (pinned && host->is_non_overlapping_and_dense()) {
    Lock lock(sim.mutex);
    Use use = use_of(*host, lane_now(device), to.is_cpu(), "aten::copy_");
    pinned->frees_by_event = true;
    sim.transfers.push_back({use, pinned, std::string(use.begin, use.end)});
    if (use.writes) memset(use.begin, 0xFF, use.end - use.begin);
    if (sim.transfers.size() > 4096) host_reaches({{sim.transfers[0].use.lane, sim.transfers[0].use.tick}});
  }
  return to;
}

using Type = std::optional<at::ScalarType>;
using Format = std::optional<at::MemoryFormat>;

Tensor empty(at::IntArrayRef size, Type type, std::optional<at::Layout>, std::optional<Device> device,
             std::optional<bool> pin, Format format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(KEY), c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type, std::optional<at::Layout>,
                     std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, c10::DispatchKeySet(KEY),
                                           c10::dtype_or_default(type));
}

void make_room(const Tensor& t) {
  if (t.numel() && bytes_needed(t) > t.storage().nbytes()) resize_storage(t.storage(), bytes_needed(t));
}

const Tensor& resize_(const Tensor& t, at::IntArrayRef size, Format format) {
  if (t.sizes() != size) {
    t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    make_room(t);
  }
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return t;
}

Tensor& set_(Tensor& t, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(t.device() == storage.device(), "Attempted to set the storage of a tensor on device \"", t.device(),
              "\" to a storage on different device \"", storage.device(), "\".");
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.data())
    impl->set_sizes_and_strides(size, stride);
  else
    impl->set_sizes_contiguous(size);
  make_room(t);
  return t;
}
}  // namespace gpusim
