/* The part of rocprofiler-sdk's interface that the shim uses, in the layout of -DROCPROFILER_VERSION_MAJOR.
 * Fields that nobody reads are padding. */
#include <stddef.h>
#include <stdint.h>

#if ROCPROFILER_VERSION_MAJOR == 0
#define NEW_IN_1(field)
#else
#define NEW_IN_1(field) field;
#endif

enum { ROCPROFILER_STATUS_SUCCESS };
enum {
    ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API = 5,
    ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT = 10,
    ROCPROFILER_CALLBACK_TRACING_KERNEL_DISPATCH = 12,
    ROCPROFILER_CALLBACK_TRACING_MEMORY_COPY,
};
enum { ROCPROFILER_CALLBACK_PHASE_NONE, ROCPROFILER_CALLBACK_PHASE_ENTER, ROCPROFILER_CALLBACK_PHASE_EXIT };
enum { ROCPROFILER_CODE_OBJECT_LOAD = 1, ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER };
enum { ROCPROFILER_KERNEL_DISPATCH_ENQUEUE = 1, ROCPROFILER_KERNEL_DISPATCH_COMPLETE };
enum {
    ROCPROFILER_MEMORY_COPY_HOST_TO_HOST = 1,
    ROCPROFILER_MEMORY_COPY_HOST_TO_DEVICE,
    ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST,
    ROCPROFILER_MEMORY_COPY_DEVICE_TO_DEVICE,
};
enum { ROCPROFILER_AGENT_INFO_VERSION_0 = 1 };
enum { ROCPROFILER_AGENT_TYPE_CPU = 1, ROCPROFILER_AGENT_TYPE_GPU };

typedef struct {
    NEW_IN_1(size_t size)
    const char *name;
    uint32_t handle;
} rocprofiler_client_id_t;

typedef struct {
    size_t size;
    int (*initialize)(void *, void *);
    void (*finalize)(void *);
    void *tool_data;
} rocprofiler_tool_configure_result_t;

typedef struct {
    uint64_t context_id, thread_id, correlation_id[2];
    NEW_IN_1(uint64_t ancestor)
    uint32_t kind, operation, phase;
    void *payload;
} rocprofiler_callback_tracing_record_t;

typedef struct {
    uint64_t size, args[9 + 2 * ROCPROFILER_VERSION_MAJOR];
    union { int error; uint64_t largest[3]; } retval;
} rocprofiler_callback_tracing_hip_api_data_t;

typedef struct {
    uint64_t size, code_object_id, rocp_agent;
} rocprofiler_callback_tracing_code_object_load_data_t;

typedef struct {
    uint64_t size, kernel_id, code_object_id;
    const char *kernel_name;
} rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t;

typedef struct {
    uint64_t size, start_timestamp, end_timestamp;
    struct { uint64_t size, agent_id, queue_id, kernel_id; } dispatch_info;
} rocprofiler_callback_tracing_kernel_dispatch_data_t;

typedef struct {
    uint64_t size, start_timestamp, end_timestamp, dst_agent_id, src_agent_id, bytes;
} rocprofiler_callback_tracing_memory_copy_data_t;

typedef struct {
    uint64_t size, id;
    uint32_t type, counts[22], location_id, domain, limits[37];
    const char *product_name, *model_name;
    uint32_t numbers[4];
    NEW_IN_1(uint64_t uuid[1])
} rocprofiler_agent_v0_t;

typedef rocprofiler_tool_configure_result_t *Configure(uint32_t, const char *, uint32_t, rocprofiler_client_id_t *);
typedef void Callback(rocprofiler_callback_tracing_record_t, uint64_t *, void *);

int rocprofiler_force_configure(Configure *);
int rocprofiler_create_context(uint64_t *);
int rocprofiler_configure_callback_tracing_service(uint64_t, uint32_t, const uint32_t *, size_t, Callback *, void *);
int rocprofiler_start_context(uint64_t);
