/* A fake of ROCm's runtimes and of librocprofiler-register, in one library. With -DWITH_HIP it has HIP's
 * calls too. FAKE_HIP_CARDS lists the cards that HIP shows, by ordinal, one digit each. With
 * FAKE_HIP_HANGS, asking for an address blocks for ever. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef int Entry(const char *, uint64_t, uint64_t, void **, uint64_t);

/* Offers a runtime's table by the real library's rules, which end a process that has a tool and no SDK.
 * Gives 0 if the SDK took it. */
int fake_register(const char *name) {
    if (!dlsym(RTLD_DEFAULT, "rocprofiler_configure") && !getenv("ROCP_TOOL_LIBRARIES") && !getenv("ROCPROFILER_REGISTER_FORCE_LOAD"))
        return 1;
    Entry *entry = dlsym(RTLD_DEFAULT, "rocprofiler_set_api_table");
    void *sdk = entry ? NULL : dlopen("librocprofiler-sdk.so", RTLD_LAZY | RTLD_GLOBAL);
    if (sdk) entry = dlsym(sdk, "rocprofiler_set_api_table");
    if (!entry) abort();
    return entry(name, 60400, 3, (void *[]){(void *)name}, 1) != 0;
}

#ifdef WITH_HIP
static const char *cards(void) { return getenv("FAKE_HIP_CARDS") ?: "01"; }

static void traced(const char *line) {
    void (*fake)(const char *) = dlsym(RTLD_DEFAULT, "fake_sdk_do");
    if (fake) fake(line);
}

int hipGetDeviceCount(int *count) {
    traced("enter hipGetDeviceCount");
    *count = strlen(cards());
    traced("exit hipGetDeviceCount");
    return 0;
}

int hipDeviceGetPCIBusId(char *text, int size, int ordinal) {
    while (getenv("FAKE_HIP_HANGS")) pause();
    snprintf(text, size, "0000:%02x:00.0", 0xc8 - (cards()[ordinal] - '0'));
    return 0;
}
#endif
