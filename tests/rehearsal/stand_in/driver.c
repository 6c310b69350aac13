// A stand-in for the CUDA runtime, the driver and cuBLAS, in which no kernel does anything.
// build.py makes every call that is not written out here succeed and do nothing.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { CUDA_13 = 13000, PROCESSORS = 108, PAGE = 4096 };

// The card, as build.py describes it.

static size_t setting(const char *name) { return strtoull(getenv(name), NULL, 10); }
static int capability(void) { return setting("STAND_IN_CAPABILITY"); }
static int shared_bytes(void) { return setting("STAND_IN_SHARED_KIB") << 10; }
static size_t memory_bytes(void) { return setting("STAND_IN_MEMORY_MIB") << 20; }

static _Thread_local int current_device;

int cudaGetDeviceCount(int *count) { return *count = setting("STAND_IN_DEVICES"), 0; }
int cudaGetDevice(int *device) { return *device = current_device, 0; }
int cudaSetDevice(int device) { return current_device = device, 0; }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cudaDriverGetVersion(int *version) { return *version = CUDA_13, 0; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }

static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return PROCESSORS;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return capability() < 80 ? 1024 : 2048;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_bytes();
    case cudaDevAttrL2CacheSize: return 40 << 20;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;
    default: return 0;
  }
}

int cudaDeviceGetAttribute(int *value, int which) { return *value = attribute(which), 0; }
int cuDeviceGetAttribute(int *value, int which) { return *value = attribute(which), 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *card) {
#define OF(name) attribute(cudaDevAttr##name)
  *card = (struct cudaDeviceProp){
      .major = OF(ComputeCapabilityMajor),
      .minor = OF(ComputeCapabilityMinor),
      .totalGlobalMem = memory_bytes(),
      .multiProcessorCount = OF(MultiProcessorCount),
      .warpSize = OF(WarpSize),
      .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
      .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
      .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
      .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
      .regsPerBlock = OF(MaxRegistersPerBlock),
      .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
      .l2CacheSize = OF(L2CacheSize),
      .memoryBusWidth = OF(GlobalMemoryBusWidth),
  };
  snprintf(card->name, sizeof card->name, "Stand-in for sm_%d, which is no GPU", capability());
  return 0;
}

// Capturing a graph. As on a GPU, a wait for the device spoils it.

static _Thread_local int last_error;
static atomic_ullong capture; // The number of the one under way, or 0.
static atomic_int is_spoiled;
int stand_in_make_handle(void **handle);

static int refuse_in_capture(void) {
  return is_spoiled = 1, last_error = cudaErrorStreamCaptureUnsupported;
}

int cudaStreamBeginCapture(void) {
  static atomic_ullong begun;
  return is_spoiled = 0, capture = ++begun, 0;
}

int cudaStreamEndCapture(void *stream, void **graph) {
  capture = 0;
  return is_spoiled ? last_error = cudaErrorStreamCaptureInvalidated : stand_in_make_handle(graph);
}

int cudaStreamIsCapturing(void *stream, int *status) { return *status = capture != 0, 0; }

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *number, void **graph) {
  if (number) *number = capture;
  if (graph) *graph = &capture;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { return *count = 1, 0; }

// Launches: kernels, cuBLAS's products, copies, fills and graphs. build.py writes most of them.

atomic_long stand_in_launches;
int stand_in_launch(void) { return stand_in_launches += !capture, 0; }

// Waits: the calls at which a real host would stand still until the device has caught up.

atomic_long stand_in_waits;
static int wait_for_device(void) { return capture ? refuse_in_capture() : (stand_in_waits++, 0); }

int cudaDeviceSynchronize(void) { return wait_for_device(); }
int cudaStreamSynchronize(void) { return wait_for_device(); }
int cudaEventSynchronize(void) { return wait_for_device(); }

// Memory. It is mapped and never touched, so 80 GB of it cost the host nothing.

static atomic_size_t allocated;

static void *map(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  size_t *header = mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (header == MAP_FAILED) perror("stand-in driver"), abort();
  *header = bytes;
  return (char *)header + PAGE;
}

static size_t unmap(void *block) {
  if (!block) return 0;
  size_t *header = (size_t *)((char *)block - PAGE), bytes = *header;
  munmap(header, PAGE + bytes);
  return bytes;
}

int cudaMalloc(void **block, size_t bytes) {
  if (allocated + bytes > memory_bytes()) return last_error = cudaErrorMemoryAllocation;
  allocated += bytes;
  return *block = map(bytes), 0;
}

int cudaFree(void *block) { return allocated -= unmap(block), wait_for_device(); }
int cudaHostAlloc(void **block, size_t bytes) { return *block = map(bytes), 0; }
int cudaFreeHost(void *block) { return unmap(block), 0; }

int cudaMemGetInfo(size_t *free, size_t *total) {
  return *total = memory_bytes(), *free = *total - allocated, 0;
}

int cudaGetLastError(void) {
  int error = last_error;
  return last_error = 0, error;
}

// A lone byte is a flag, such as "the weights are finite", and reads as true. All else reads as 0.
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, bytes == 1, bytes);
  return stand_in_launch();
}

int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind), wait_for_device();
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *about) {
  return *about = (struct cudaPointerAttributes){.device = current_device}, 0;
}

int cuPointerGetAttribute(uint64_t *address, int which, uint64_t pointer) {
  return *address = pointer, 0;
}

// Streams, events, modules and contexts. Callers only compare their handles.

int stand_in_make_handle(void **handle) {
  static atomic_uintptr_t made;
  return *handle = (void *)(PAGE * ++made), 0;
}

int cuCtxGetCurrent(void **context) { return *context = &current_device, 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { return *active = 1, 0; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -3, 0; }
int cudaStreamGetPriority(void *stream, int *priority) { return *priority = 0, 0; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, 0; }

// Kernels. Each is small enough for any launch.

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
  *kernel = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .ptxVersion = capability(), .binaryVersion = capability()};
  return 0;
}

int cuFuncGetAttribute(int *value, int which) {
  enum { MOST_THREADS = 0, REGISTERS = 4 };
  return *value = which == MOST_THREADS ? 1024 : which == REGISTERS ? 32 : 0, 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 1, 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
  return *found = 1, 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *is_missing) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (is_missing) *is_missing = !*function;
  return 0;
}
