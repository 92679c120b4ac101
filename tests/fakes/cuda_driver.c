/* A fake libcuda.so.1 that loads the injection library as the real one does. FAKE_CUDA_CARDS lists
 * the cards by ordinal, one digit each; card N's UUID is 16 bytes of 0xaN. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What the fake takes for device memory. */
char fake_device_memory[64];
int fake_pointer_queries;

static int initialised;

static const char *cards(void) { return getenv("FAKE_CUDA_CARDS") ? getenv("FAKE_CUDA_CARDS") : "01"; }

CUresult cuInit(unsigned flags) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    if (library) ((int (*)(void))dlsym(library, "InitializeInjection"))();
    __atomic_store_n(&initialised, 1, __ATOMIC_RELEASE);
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    if (!__atomic_load_n(&initialised, __ATOMIC_ACQUIRE)) return CUDA_ERROR_NOT_INITIALIZED;
    *count = strlen(cards());
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = cards()[ordinal] - '0';
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    memset(uuid->bytes, 0xa0 + device, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "Fake card %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? 0xa0 + device : 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr pointer) {
    if (!initialised || count != 1 || attributes[0] != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) abort();
    fake_pointer_queries++;
    *(unsigned *)values[0] = pointer - (CUdeviceptr)fake_device_memory < sizeof fake_device_memory ? CU_MEMORYTYPE_DEVICE : 0;
    return CUDA_SUCCESS;
}
