/* A user's profiler, which counts the HIP calls that it hears of. With -DEXPORTED the SDK can find it by
 * name; with -DROCTRACER it uses roctracer instead. */
#include <stdio.h>

#ifdef ROCTRACER
int roctracer_open_pool(const int *), roctracer_open_pool_expl(const int *, const int *);

int start_profiler(void) { return roctracer_open_pool(&(int){1}) + roctracer_open_pool_expl(&(int){20}, &(int){300}); }
#else
#include "rocprofiler.h"

static int calls;

static void on_call(rocprofiler_callback_tracing_record_t record, uint64_t *note, void *data) {
    (void)note, (void)data;
    calls += record.phase == ROCPROFILER_CALLBACK_PHASE_ENTER;
}

static int initialize(void *finalize, void *data) {
    uint64_t context;
    (void)finalize;
    return rocprofiler_create_context(&context) ||
           rocprofiler_configure_callback_tracing_service(context, ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API, (uint32_t[]){2}, 1, on_call, data) ||
           rocprofiler_start_context(context);
}

#ifndef EXPORTED
static
#endif
rocprofiler_tool_configure_result_t *rocprofiler_configure(uint32_t version, const char *text, uint32_t priority, rocprofiler_client_id_t *client) {
    static rocprofiler_tool_configure_result_t tool = {sizeof tool, initialize, NULL, NULL};
    (void)version, (void)text, (void)priority;
    client->name = "profiler";
    return &tool;
}

int start_profiler(void) { return rocprofiler_force_configure(rocprofiler_configure); }

__attribute__((destructor)) static void report(void) { printf("{\"heard\": %d}\n", calls); }
#endif
