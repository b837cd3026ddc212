// Device memory and pinned host memory. Both are ordinary allocations that remember which streams have used them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <bit>

#include "clocks.h"

namespace gpusim {
char* on_host(const void* pointer) { return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(pointer) & ~UNMAPPED); }

std::shared_ptr<Block> block_at(const void* pointer) {
  auto found = sim.blocks.upper_bound(on_host(pointer));
  if (found == sim.blocks.begin()) return nullptr;
  --found;
  return on_host(pointer) < found->first + found->second->size ? found->second : nullptr;
}

void release(void* pointer) {
  Lock lock(sim.mutex);
  auto block = block_at(pointer);
  if (bad_fork && block->frees_by_event) {
    fputs("CUDA error: initialization error (gpusim: a forked child has freed memory that a stream has used)\n", stderr);
    abort();
  }
  if (block->lane < 0) sim.pinned -= std::bit_ceil(block->size);
  for (auto& use : block->uses)
    if (use.lane != block->lane && !block->recorded.count(use.lane)) sim.freed[block->lane].push_back(use);
  if (block->lane >= 0) sim.allocated[block->lane / 100] -= block->size;
  sim.blocks.erase(block->memory.get());
}

void* acquire(size_t size, int lane) {
  if (!size) return nullptr;
  check_fork();
  auto block = std::make_shared<Block>();
  block->memory.reset(static_cast<char*>(aligned_alloc(64, (size + 63) / 64 * 64)));
  block->size = size;
  block->lane = lane;
  memset(block->memory.get(), 0xFF, size);  // so that uninitialized memory reads as NaN, or -1
  Lock lock(sim.mutex);
  if (lane >= 0) {
    for (auto& use : std::exchange(sim.freed[lane], {}))
      if (clock_of(lane)[use.lane] < use.tick)
        hazard(c10::str(show(lane), " may reuse freed memory that ", use.op, " on ", show(use.lane),
                        " still uses: record_stream is missing"));
    const int device = lane / 100;
    sim.allocated[device] += size;
    sim.peak[device] = std::max(sim.peak[device], sim.allocated[device]);
    sim.touched |= 1 << device;
  } else {
    sim.pinned += std::bit_ceil(size);  // torch rounds each pinned block up to a power of two
  }
  sim.blocks[block->memory.get()] = block;
  return block->memory.get() + (lane >= 0 ? UNMAPPED : 0);
}

// `by_event` is false where torch keeps the memory from reuse in another way, as it does for a collective.
void record_stream(const void* pointer, const Stream& stream, bool by_event = false) {
  Lock lock(sim.mutex);
  if (auto block = block_at(pointer)) {
    block->recorded.insert(lane(stream));
    block->frees_by_event |= by_event && lane(stream) != block->lane;
  }
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    void* pointer = acquire(size, lane_now(current_device));
    return {pointer, pointer, release, Device(TYPE, current_device)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(on_host(to), on_host(from), size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, Stream stream) override { record_stream(pointer.get(), stream); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = sim.allocated[device];
    stats.allocated_bytes[0].peak = sim.peak[device];
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex device) override { sim.peak[device] = sim.allocated[device]; }
};
DeviceMemory& device_memory = *new DeviceMemory;

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* pointer = acquire(size, -1);
    return {pointer, pointer, release, Device(at::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
PinnedMemory& pinned_memory = *new PinnedMemory;

size_t bytes_needed(const Tensor& t) {
  return at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
}

Use use_of(const Tensor& t, int lane, bool writes, const std::string& op) {
  TORCH_CHECK(bytes_needed(t) <= t.storage().nbytes(), "illegal memory access: ", op, " got a freed tensor");
  char* base = on_host(t.storage().data());
  return {lane, ++clock_of(lane)[lane], base + t.storage_offset() * t.itemsize(), base + bytes_needed(t), writes, op};
}

// Note that the current stream of `device` reads or writes a tensor, and check that it has waited for whatever it must.
void touch(const Tensor& t, int device, bool writes, const std::string& op) {
  if (!t.numel()) return;
  check_fork();
  Lock lock(sim.mutex);
  Use now = use_of(t, lane_now(device), writes, op);
  auto block = block_at(now.begin);
  Clock& clock = sim.clocks[now.lane];
  for (auto& use : block->uses)
    if (use.begin < now.end && now.begin < use.end && (writes || use.writes) && clock[use.lane] < use.tick)
      hazard(c10::str(op, " on ", show(now.lane), writes ? " writes" : " reads", " memory without waiting for ", use.op,
                      " on ", show(use.lane)));
  // Forget the uses that this one covers and comes after.
  std::erase_if(block->uses, [&](const Use& use) {
    return now.begin <= use.begin && use.end <= now.end && (writes || !use.writes) && clock[use.lane] >= use.tick;
  });
  block->uses.push_back(now);
  if (block->uses.size() > 256) block->uses.pop_front();
}

void resize_storage(c10::Storage storage, int64_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_memory.allocate(size);
  if (size_t kept = std::min<size_t>(size, storage.nbytes()))
    device_memory.copy_data(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

Tensor tensor_over(c10::Storage storage, c10::DispatchKey key, const Tensor& like) {
  Tensor t = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  t.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  t._set_conj(like.is_conj());
  t._set_neg(like.is_neg());
  return t;
}

c10::Storage host_storage(const Tensor& t) {
  c10::DataPtr borrowed(on_host(t.storage().data()), Device(at::kCPU));
  return {{}, t.storage().nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true};
}

// A CPU tensor over a device tensor's memory.
Tensor host_view(const Tensor& t) { return t.is_cpu() ? t : tensor_over(host_storage(t), c10::DispatchKey::CPU, t); }
}  // namespace gpusim
