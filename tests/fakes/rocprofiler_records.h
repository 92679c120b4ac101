/* Short names for the payloads of rocprofiler-sdk's callbacks. Include it after the SDK's declarations. */
typedef rocprofiler_callback_tracing_hip_api_data_t Call;
typedef rocprofiler_callback_tracing_code_object_load_data_t Code;
typedef rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t Symbol;
typedef rocprofiler_callback_tracing_kernel_dispatch_data_t Dispatch;
typedef rocprofiler_callback_tracing_memory_copy_data_t Copy;

#if ROCPROFILER_VERSION_MAJOR == 0
#define SINCE_1(value) 0
#else
#define SINCE_1(value) (value)
#endif

#if ROCPROFILER_VERSION_MAJOR == 0
#define READ_OF_AGENT (offsetof(rocprofiler_agent_v0_t, product_name) + 8)
#else
#define READ_OF_AGENT (offsetof(rocprofiler_agent_v0_t, uuid) + 8)
#endif
