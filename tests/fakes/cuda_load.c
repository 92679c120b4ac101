/* A fake libcuda.so.1 for `gputally load`, on the real header. It has two cards of 64 MiB, the second of which cannot
 * use managed or pageable memory. Its kernels run on the host, and each is said to take 20 ms.
 * By the events' clock, a kernel's first launch takes a second more.
 *
 * FAKE_CUDA_FAIL names a function that fails. With FAKE_CUDA_FLIP a kernel damages one word.
 * It says on standard error when the first kernel runs, and at its exit how many things were never freed. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define CAPACITY (64 << 20)
#define CALL(name, ...)                                                                              \
    {                                                                                                \
        if (getenv("FAKE_CUDA_FAIL") && !strcmp(getenv("FAKE_CUDA_FAIL"), #name)) return CUDA_ERROR_UNKNOWN; \
        __VA_ARGS__;                                                                                 \
        return CUDA_SUCCESS;                                                                         \
    }
#define IN_CONTEXT(name, ...) CALL(name, if (!current) return CUDA_ERROR_INVALID_CONTEXT; __VA_ARGS__)

static _Atomic int held, launches;
static __thread CUcontext current;
static __thread float milliseconds;
static __thread int has_run[2];

static void *take(size_t bytes) { return (void)held++, malloc(bytes); }
static void give(void *thing) { held--; free(thing); }
__attribute__((destructor)) static void count(void) { fprintf(stderr, "never freed: %d\n", held); }

static int attribute(CUdevice_attribute which, CUdevice card) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 2;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return 0;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: return 1;
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: return card == 0;
    default: abort();
    }
}

static void run(const char *kernel, void **arguments) {
    if (!launches++) fputs("running\n", stderr);
    int is_sweep = !strcmp(kernel, "sweep");
    milliseconds += has_run[is_sweep]++ ? 20 : 1020;
    if (!is_sweep) return (void)usleep(1000);
    unsigned *words = *(unsigned **)arguments[0];
    for (size_t word = 0; word < 4 * *(size_t *)arguments[1]; word++) words[word] += *(unsigned *)arguments[2];
    if (getenv("FAKE_CUDA_FLIP") && launches == 1) words[0] += 4;
}

CUresult cuInit(unsigned flags) CALL(cuInit)
CUresult cuGetErrorName(CUresult error, const char **name) CALL(cuGetErrorName, *name = "CUDA_ERROR_UNKNOWN")
CUresult cuDeviceGetCount(int *count) CALL(cuDeviceGetCount, *count = 2)
CUresult cuDeviceGet(CUdevice *card, int ordinal) CALL(cuDeviceGet, *card = ordinal)
CUresult cuDeviceGetName(char *name, int room, CUdevice card) CALL(cuDeviceGetName, snprintf(name, room, "Fake %d", card))
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice card)
    CALL(cuDeviceGetAttribute, *value = attribute(which, card))
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice card) CALL(cuDeviceTotalMem, *bytes = CAPACITY)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice card)
    CALL(cuDevicePrimaryCtxRetain, held++; *context = (CUcontext)&held)
CUresult cuDevicePrimaryCtxRelease(CUdevice card) CALL(cuDevicePrimaryCtxRelease, held--)
CUresult cuCtxSetCurrent(CUcontext context) CALL(cuCtxSetCurrent, current = context)
CUresult cuModuleLoadData(CUmodule *module, const void *text) IN_CONTEXT(cuModuleLoadData, *module = take(1))
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name)
    IN_CONTEXT(cuModuleGetFunction, *kernel = (CUfunction)name)
CUresult cuModuleUnload(CUmodule module) IN_CONTEXT(cuModuleUnload, give(module))
CUresult cuMemGetInfo(size_t *free, size_t *total) IN_CONTEXT(cuMemGetInfo, *free = CAPACITY / 2, *total = CAPACITY)
CUresult cuMemAlloc(CUdeviceptr *at, size_t bytes) IN_CONTEXT(cuMemAlloc, *at = (CUdeviceptr)take(bytes))
CUresult cuMemAllocManaged(CUdeviceptr *at, size_t bytes, unsigned flags)
    IN_CONTEXT(cuMemAllocManaged, if (flags != CU_MEM_ATTACH_GLOBAL) abort(); *at = (CUdeviceptr)take(bytes))
CUresult cuMemHostAlloc(void **at, size_t bytes, unsigned flags)
    IN_CONTEXT(cuMemHostAlloc, if (flags != CU_MEMHOSTALLOC_DEVICEMAP) abort(); *at = take(bytes))
CUresult cuMemFree(CUdeviceptr at) IN_CONTEXT(cuMemFree, give((void *)at))
CUresult cuMemFreeHost(void *at) IN_CONTEXT(cuMemFreeHost, give(at))
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) IN_CONTEXT(cuMemcpyHtoD, memcpy((void *)to, from, bytes))
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) IN_CONTEXT(cuMemcpyDtoH, memcpy(to, (void *)from, bytes))
CUresult cuEventCreate(CUevent *event, unsigned flags)
    IN_CONTEXT(cuEventCreate, if (flags != CU_EVENT_BLOCKING_SYNC) abort(); *event = take(sizeof milliseconds))
CUresult cuEventRecord(CUevent event, CUstream stream) IN_CONTEXT(cuEventRecord, *(float *)event = milliseconds)
CUresult cuEventSynchronize(CUevent event) IN_CONTEXT(cuEventSynchronize)
CUresult cuEventElapsedTime(float *time, CUevent start, CUevent end)
    IN_CONTEXT(cuEventElapsedTime, *time = *(float *)end - *(float *)start)
CUresult cuEventDestroy(CUevent event) IN_CONTEXT(cuEventDestroy, give(event))
CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **arguments, void **extra)
    IN_CONTEXT(cuLaunchKernel, run((const char *)kernel, arguments))
