// A stand-in for libcuda.so.1 that runs PTX on the CPU. NVIDIA's own header checks every prototype.
//
// EMULATED_GPUS is the number of cards. Card N fails permanently once EMULATED_GPU_FAULTS holds a file named N,
// and refuses to launch kernels while it holds one named refuse-N or unknown-error-N.
//
// It is as strict as the API allows: queued work runs only when a thread waits for it, freed memory is gone at
// once, and streams, kernels and memory work only on their own card. A kernel's fault, though, fails one wait
// rather than the card, so that one failing test does not fail the rest.

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "parser.h"
#include "scheduler.h"

constexpr size_t CARD_BYTES = 2ull << 30, ALIGNMENT = 256;
constexpr int PROCESSORS = 2;

struct ApiError {
  CUresult status;
  std::string reason;
};

static void require(bool holds, CUresult status, const char *reason) {
  if (!holds) throw ApiError{status, reason};
}

// Allocations of one kind, tracked so that accesses can be checked against their bounds.
class Heap {
 public:
  u64 allocate(size_t bytes) {
    std::lock_guard lock(mutex);
    require(bytes, CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
    require(bytes <= CARD_BYTES - used, CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
    void *start = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 2) * ALIGNMENT);  // Leaves a gap after it.
    require(start, CUDA_ERROR_OUT_OF_MEMORY, "out of host memory");
    used += sizes[u64(memset(start, POISON, bytes))] = bytes;
    return u64(start);
  }

  void release(u64 start) {
    std::lock_guard lock(mutex);
    require(sizes.contains(start), CUDA_ERROR_INVALID_VALUE, "not an allocation of this card");
    used -= sizes.extract(start).mapped();
    free(reinterpret_cast<void *>(start));
  }

  Span find(u64 address) {
    std::lock_guard lock(mutex);
    auto after = sizes.upper_bound(address);
    if (after-- == sizes.begin()) return {};
    return {after->first, after->first + after->second};
  }

  void *checked(u64 address, size_t bytes) {
    if (!find(address).holds(address, bytes)) throw Fault("a transfer out of bounds");
    return reinterpret_cast<void *>(address);
  }

  std::atomic<size_t> used = 0;

 private:
  std::mutex mutex;
  std::map<u64, size_t> sizes;
};

struct CUctx_st {
  int ordinal;
  Heap memory, pinned;
  std::atomic<bool> lost = false;
  std::atomic<u32> launches = 0;
};

struct CUstream_st {
  CUcontext card;
  std::mutex mutex;
  std::deque<std::function<void()>> queue;
  u64 finished = 0;

  void add(std::function<void()> work) {
    std::lock_guard lock(mutex);
    queue.push_back(work);
  }

  void run_until(u64 count) {
    std::lock_guard lock(mutex);
    for (; finished < count && !queue.empty(); finished++, queue.pop_front()) try {
      queue.front()();
    } catch (const Fault &fault) {
      finished += queue.size();
      queue.clear();
      throw ApiError{CUDA_ERROR_LAUNCH_FAILED, fault.what()};
    }
  }
};

struct CUevent_st {
  CUstream stream = nullptr;
  u64 count = 0;
};

struct CUfunc_st {
  CUcontext card;
  std::string ptx;
  Program program;
};

static std::deque<CUctx_st> &cards = *new std::deque<CUctx_st>;  // Threads may outlive static objects.
static std::atomic<bool> initialised;
static thread_local CUcontext current, pushed[16];
static thread_local int depth;
static thread_local char last_reason[512];

// Runs the body of an API function, and turns an ApiError into its status.
template <class F> static CUresult api_call(F body) {
  try {
    require(initialised, CUDA_ERROR_NOT_INITIALIZED, "cuInit was not called");
    body();
    return CUDA_SUCCESS;
  } catch (const ApiError &error) {
    snprintf(last_reason, sizeof last_reason, "%s", error.reason.c_str());
    return error.status;
  }
}

static CUcontext card_at(int ordinal) {
  require(size_t(ordinal) < cards.size(), CUDA_ERROR_INVALID_DEVICE, "no such card");
  return &cards[ordinal];
}

static bool is_planted(const std::string &prefix) {
  const char *folder = getenv("EMULATED_GPU_FAULTS");
  return folder && !access((folder + ("/" + prefix + std::to_string(current->ordinal))).c_str(), F_OK);
}

// Runs a call that needs a working card.
template <class F> static CUresult on_card(F body) {
  return api_call([&] {
    require(current, CUDA_ERROR_INVALID_CONTEXT, "this thread is not bound to a card");
    if (is_planted("")) current->lost = true;
    require(!current->lost, CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error encountered");
    body();
  });
}

// Runs a call on a stream, which must belong to the current card.
template <class F> static CUresult on_stream(CUstream stream, F body) {
  return on_card([&] {
    require(stream && stream->card == current, CUDA_ERROR_INVALID_HANDLE, "not a stream of this card");
    body();
  });
}

static CUresult enqueue(CUstream stream, std::function<void()> work) {
  return on_stream(stream, [&] { stream->add(work); });
}

CUresult cuInit(unsigned) {
  static std::once_flag once;
  std::call_once(once, [] {
    const char *count = getenv("EMULATED_GPUS");
    for (int ordinal = 0; ordinal < atoi(count ? count : "0"); ordinal++) cards.emplace_back().ordinal = ordinal;
    initialised = true;
  });
  return api_call([] { require(!cards.empty(), CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"); });
}

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char **text) { return *text = last_reason, CUDA_SUCCESS; }

// How cuda.bindings finds every other function. Where cuda.h renames one, the newest version is wanted.
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *found) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

// Cards and contexts

CUresult cuDeviceGetCount(int *count) { return api_call([&] { *count = cards.size(); }); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return api_call([&] { *device = card_at(ordinal)->ordinal; }); }
CUresult cuDeviceGetName(char *name, int room, CUdevice) { return api_call([&] { snprintf(name, room, "Emulated GPU"); }); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  static const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, PROCESSORS},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},
  };
  return api_call([&] {
    require(values.contains(attribute), CUDA_ERROR_INVALID_VALUE, "unknown attribute");
    *value = values.at(attribute);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *card, CUdevice device) { return api_call([&] { *card = card_at(device); }); }
CUresult cuCtxSetCurrent(CUcontext card) { return api_call([&] { current = card; }); }
CUresult cuCtxPushCurrent(CUcontext card) { return api_call([&] { pushed[depth++] = std::exchange(current, card); }); }
CUresult cuCtxPopCurrent(CUcontext *card) { return api_call([&] { *card = std::exchange(current, pushed[--depth]); }); }

// Memory

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
  return api_call([&] { *pool = reinterpret_cast<CUmemoryPool>(card_at(device)); });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void *) {
  return on_card([&] { require(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CUDA_ERROR_INVALID_VALUE, "unknown attribute"); });
}

CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) { return on_card([] {}); }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  return on_card([&] { *free = CARD_BYTES - current->memory.used, *total = CARD_BYTES; });
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
  return on_stream(stream, [&] { *address = current->memory.allocate(bytes); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return on_stream(stream, [&] { current->memory.release(address); });
}

CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned) {
  return on_card([&] { *start = reinterpret_cast<void *>(current->pinned.allocate(bytes)); });
}

CUresult cuMemFreeHost(void *start) { return on_card([&] { current->pinned.release(u64(start)); }); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return enqueue(stream, [=, card = current] {
    memcpy(card->memory.checked(to, bytes), card->pinned.checked(u64(from), bytes), bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enqueue(stream, [=, card = current] {
    memcpy(card->pinned.checked(u64(to), bytes), card->memory.checked(from, bytes), bytes);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  return enqueue(stream, [=, card = current] { memset(card->memory.checked(to, bytes), byte, bytes); });
}

// Streams and events

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return on_card([&] {
    require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "a blocking stream");
    *stream = new CUstream_st{current};
  });
}

CUresult cuStreamSynchronize(CUstream stream) { return on_stream(stream, [&] { stream->run_until(~0ull); }); }
CUresult cuStreamDestroy(CUstream stream) { return on_stream(stream, [&] { delete stream; }); }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return on_card([&] {
    require(flags == CU_EVENT_DISABLE_TIMING, CUDA_ERROR_INVALID_VALUE, "a timed event");
    *event = new CUevent_st;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return on_stream(stream, [&] {
    std::lock_guard lock(stream->mutex);
    *event = {stream, stream->finished + stream->queue.size()};
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return on_card([&] {
    if (event->stream) event->stream->run_until(event->count);
  });
}

CUresult cuEventDestroy(CUevent event) { return on_card([&] { delete event; }); }

// Kernels. A module has one function, and shares its handle.

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  return on_card([&] {
    try {
      std::string ptx = static_cast<const char *>(image);
      *module = reinterpret_cast<CUmodule>(new CUfunc_st{current, ptx, Parser(ptx).program});
    } catch (const std::exception &error) {
      throw ApiError{CUDA_ERROR_INVALID_PTX, error.what()};
    }
  });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return on_card([&] {
    *function = reinterpret_cast<CUfunction>(module);
    bool found = (*function)->ptx.find(std::string(".entry ") + name + "(") != std::string::npos;
    require(found, CUDA_ERROR_NOT_FOUND, "no such kernel");
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned dynamic_bytes, CUstream stream,
                        void **parameters, void **extra) {
  return on_stream(stream, [&] {
    const Program &program = function->program;
    require(function->card == current, CUDA_ERROR_INVALID_HANDLE, "not a kernel of this card");
    require(!is_planted("refuse-"), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch");
    require(!is_planted("unknown-error-"), CUresult(998), "an error that cuda.h does not list");
    require(grid_y * grid_z * block_y * block_z == 1 && !dynamic_bytes && !extra && threads % WARP == 0,
            CUDA_ERROR_NOT_SUPPORTED, "only launches of whole warps, in one dimension, are emulated");
    require(blocks && blocks <= INT_MAX && threads && threads <= program.max_threads, CUDA_ERROR_INVALID_VALUE,
            "a grid or block of an impossible size");
    std::vector<u64> constants = program.constants;
    for (size_t i = 0; i < program.parameter_bytes.size(); i++)
      memcpy(&constants[i], parameters[i], program.parameter_bytes[i]);
    stream->add([=, &program, card = current, seed = ++current->launches] {
      Grid grid{std::vector<Row>(constants.size()), [&](u64 address) { return card->memory.find(address); }};
      for (size_t i = 0; i < constants.size(); i++) grid.constants[i].fill(constants[i]);
      Scheduler(program, grid, blocks, threads, seed).run();
    });
  });
}
