// The simulator's state, and its idea of time.
//
// A "lane" is one stream of one device. Each operation takes the next tick of its lane. Every lane, and the host, has a
// vector clock: for each lane, the last tick that it is known to come after. Waiting for a stream or an event merges
// clocks. Two uses of the same memory race if neither's clock has reached the other's tick.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <Python.h>

#include <deque>
#include <map>
#include <set>

namespace gpusim {
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::IValue, c10::Stream;
using Lock = std::lock_guard<std::mutex>;

constexpr int MAX_DEVICES = 16;
constexpr int STREAMS_PER_DEVICE = 32;  // new streams come from a pool of this size, as on CUDA
// This bit is set in device pointers, so that the host crashes if it reads through one.
constexpr uintptr_t UNMAPPED = 1ull << 62;

c10::DeviceType TYPE;
c10::DispatchKey KEY;
int device_count;
bool bad_fork;  // this process was forked from one that had used the device
void check_fork() { TORCH_CHECK(!bad_fork, "Cannot re-initialize CUDA in forked subprocess"); }
thread_local DeviceIndex current_device = 0;
thread_local int current_stream[MAX_DEVICES] = {};

using Clock = std::map<int, uint64_t>;  // a tick for each lane
int lane(int device, int stream) { return device * 100 + stream; }
int lane(const Stream& stream) { return lane(stream.device_index(), stream.id()); }
int lane_now(int device) { return lane(device, current_stream[device]); }
std::string show(int lane) { return c10::str("stream ", lane % 100, " of device ", lane / 100); }

// One operation's read or write of a range of memory.
struct Use {
  int lane;
  uint64_t tick;
  char *begin, *end;
  bool writes;
  std::string op;
};

// One allocation.
struct Block {
  std::unique_ptr<char, decltype(&free)> memory{nullptr, free};
  size_t size;
  int lane;  // -1 for pinned host memory
  std::deque<Use> uses;
  std::set<int> recorded;  // the lanes that were passed to record_stream
  bool frees_by_event = false;  // torch records an event when it frees this block, which is a call of CUDA
};

// A non-blocking copy to or from pinned memory, which the host has not waited for.
struct Transfer {
  Use use;
  std::shared_ptr<Block> block;
  std::string bytes;
};

struct State {
  std::mutex mutex;
  std::map<int, Clock> clocks;
  Clock host;
  std::map<char*, std::shared_ptr<Block>> blocks;
  std::map<int, std::vector<Use>> freed;  // by the lane that may hand the memory out again
  std::deque<Transfer> transfers;
  int64_t allocated[MAX_DEVICES] = {};
  int64_t peak[MAX_DEVICES] = {};
  int64_t pinned = 0;   // the bytes of pinned memory that are in use
  int64_t touched = 0;  // a bit for each device on which this process has allocated
  int64_t next_stream = 0;
  int64_t polls = 0;                   // how often the host has asked whether an event has finished
  std::atomic<int64_t> sync_mode = 0;  // as in torch.cuda.set_sync_debug_mode: 0 is off, 1 warns, 2 raises
};
State& sim = *new State;  // never destroyed, because tensors are freed until the process ends

void hazard(const std::string& what) { TORCH_CHECK(false, "gpusim hazard: ", what); }

void merge(Clock& into, const Clock& from) {
  for (auto [lane, tick] : from) into[lane] = std::max(into[lane], tick);
}

// Whatever is queued on a stream comes after everything that the host has waited for.
Clock& clock_of(int lane) {
  merge(sim.clocks[lane], sim.host);
  return sim.clocks[lane];
}

template <class Which>
void finish_transfers(Which which) {
  bool changed = false;
  std::erase_if(sim.transfers, [&](const Transfer& one) {
    if (!which(one)) return false;
    if (one.use.writes)
      memcpy(one.use.begin, one.bytes.data(), one.bytes.size());
    else
      changed |= memcmp(one.use.begin, one.bytes.data(), one.bytes.size()) != 0;
    return true;
  });
  if (changed) hazard("the host wrote to pinned memory while a non-blocking copy was reading it");
}

void host_reaches(const Clock& clock) {
  merge(sim.host, clock);
  finish_transfers([](const Transfer& one) { return sim.host[one.use.lane] >= one.use.tick; });
}

// torch.cuda.set_sync_debug_mode does not see waits for an event or the whole device. Here it does.
void count_sync(const std::string& why) {
  if (sim.sync_mode == 0) return;
  const std::string message = "called a synchronizing CUDA operation (" + why + ")";
  TORCH_CHECK(sim.sync_mode == 1, message);
  // Not TORCH_WARN, which some of torch's bindings print instead of passing it to Python.
  PyGILState_STATE gil = PyGILState_Ensure();
  const bool is_error = PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0;
  if (is_error) PyErr_Clear();
  PyGILState_Release(gil);
  TORCH_CHECK(!is_error, message);
}

void synchronize(int lane, const std::string& why) {
  count_sync(why);
  Lock lock(sim.mutex);
  host_reaches(sim.clocks[lane]);
}
}  // namespace gpusim
