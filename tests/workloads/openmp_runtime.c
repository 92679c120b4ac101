/* Calls the preloaded tool as a runtime with GPUs would, for events that LLVM's host devices never give.
 * Usage: openmp_runtime emi|older|none DEVICE_TYPE [CUDA_DRIVER] */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <omp-tools.h>
#include <string.h>
#include <unistd.h>

enum { HOST = 2 };
static const char *mode;
static ompt_callback_t callbacks[64];
#define CALL(name, ...) ((ompt_callback_##name##_t)callbacks[ompt_callback_##name])(__VA_ARGS__)

static ompt_set_result_t set(ompt_callbacks_t event, ompt_callback_t callback) {
    if (!strcmp(mode, "none") || (!strcmp(mode, "older") && event >= ompt_callback_target_emi)) return ompt_set_never;
    callbacks[event] = callback;
    return ompt_set_always;
}

static ompt_interface_fn_t lookup(const char *name) {
    return strcmp(name, "ompt_set_callback") ? NULL : (ompt_interface_fn_t)set;
}

static void move(ompt_target_data_op_t kind, int from, int to, size_t bytes) {
    ompt_id_t id = 0;
    if (callbacks[ompt_callback_target_data_op]) CALL(target_data_op, 0, 1, kind, NULL, from, NULL, to, bytes, NULL);
    for (int end = ompt_scope_begin; end <= ompt_scope_end && callbacks[ompt_callback_target_data_op_emi]; end++)
        CALL(target_data_op_emi, end, NULL, NULL, &id, kind, NULL, from, NULL, to, bytes, NULL);
}

static void launch(int device) {
    ompt_data_t target = {0};
    ompt_id_t id = 0;
    if (callbacks[ompt_callback_target]) {
        CALL(target, ompt_target, ompt_scope_begin, device, NULL, 77, NULL);
        CALL(target_submit, 77, 1, 1);
        CALL(target, ompt_target, ompt_scope_end, device, NULL, 77, NULL);
    }
    if (callbacks[ompt_callback_target_emi]) {
        CALL(target_emi, ompt_target, ompt_scope_begin, device, NULL, NULL, &target, NULL);
        CALL(target_submit_emi, ompt_scope_begin, &target, &id, 1);
        CALL(target_submit_emi, ompt_scope_end, &target, &id, 1);
        CALL(target_emi, ompt_target, ompt_scope_end, device, NULL, NULL, &target, NULL);
    }
}

int main(int argc, char **argv) {
    mode = argv[1];
    ompt_start_tool_result_t *(*start)(unsigned, const char *) = dlsym(RTLD_DEFAULT, "ompt_start_tool");
    ompt_start_tool_result_t *tool = start(201811, "scripted");
    if (!tool->initialize(lookup, 0, &tool->tool_data)) return 0;
    if (argc > 3) ((int (*)(unsigned))dlsym(dlopen(argv[3], RTLD_NOW), "cuInit"))(0);
    for (int device = 0; device < HOST; device++) CALL(device_initialize, device, argv[2], NULL, lookup, NULL);
    move(ompt_target_data_alloc, HOST, 0, 1 << 20);
    move(ompt_target_data_transfer_to_device, HOST, 0, 1000);
    move(ompt_target_data_transfer_from_device, 0, 1, 200);
    move(ompt_target_data_transfer_to_device, 0, 0, 30);
    move(ompt_target_data_transfer_from_device, 1, HOST, 4);
    move(ompt_target_data_transfer_to_device, HOST, HOST, 50000);
    launch(1);
    move(ompt_target_data_delete, 0, -1, 0);
    usleep(200000);
}
