/* The tests' fake CUPTI, with stop watches around the shim's part. */
#define _GNU_SOURCE
#include <cupti.h>
#define cuptiActivityGetNextRecord next_record
#include "../tests/fakes/cupti.c"
#undef cuptiActivityGetNextRecord

#include "timing.h"

enum { KERNELS = 20000, ROUNDS = 9 };
static double record_times[4096];
static size_t walks;
static _Atomic size_t walked;

/* Only the shim calls this one, so the time from its first call on a buffer to its last is the shim's. */
CUptiResult cuptiActivityGetNextRecord(uint8_t *memory, size_t filled, CUpti_Activity **record) {
    static double began;
    if (!*record) began = nanos();
    CUptiResult result = next_record(memory, filled, record);
    if (result != CUPTI_SUCCESS) {
        record_times[walks++ % 4096] = (nanos() - began) / (filled / sizeof(Kernel));
        walked += filled / sizeof(Kernel);
    }
    return result;
}

static void call(CUpti_CallbackData *data) {
    data->correlationId++, data->callbackSite = CUPTI_API_ENTER;
    callback(NULL, CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, data);
    data->callbackSite = CUPTI_API_EXIT;
    callback(NULL, CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, data);
}

void time_the_shim(void) {
    static double calls[BATCHES], reads[BATCHES];
    int result = 0;
    CUpti_CallbackData data = {.functionName = "cudaLaunchKernel", .functionReturnValue = &result};
    fake_cupti_do("resource 5 0");
    fake_cupti_do("resource 1 0");
    for (int batch = 0; batch < BATCHES; batch++) {
        calls[batch] = TIME(call(&data));
        reads[batch] = TIME(read_counter(), read_counter());
    }
    for (size_t round = 1; round <= ROUNDS; round++) {
        uint64_t now;
        cuptiGetTimestamp(&now);
        pthread_mutex_lock(&lock);
        for (uint64_t start = now - 2000 * KERNELS; start < now; start += 2000)
            append(NULL, &(Kernel){.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .start = start, .end = start + 1000, .name = "step"});
        pthread_mutex_unlock(&lock);
        while (walked < round * KERNELS) usleep(1000);
    }
    printf("{\"callNanos\": %f, \"twoReadsNanos\": %f, \"recordNanos\": %f}\n", median(calls, BATCHES),
           median(reads, BATCHES), median(record_times, walks < 4096 ? walks : 4096));
}
