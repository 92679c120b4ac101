/* When it is loaded, this has the real NCCL at -DLIBRARY load a profiler plug-in and tell it of some operations.
 *
 * With no GPU NCCL makes no communicator. So this calls its internal functions on zeroed structures. Every capital name
 * below is an address, an offset or a constant, which the test takes from the library's debug information.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#define AT(type, structure, offset) (*(type *)((char *)(structure) + (offset)))
#define CALL(address, ...) \
    if (((int (*)())(base + (address)))(__VA_ARGS__)) abort()

static uintptr_t base;

static void *new_communicator(uint64_t id, const char *name) {
    void *made = calloc(1, COMM_SIZE);
    AT(uint64_t, made, COMM_ID) = id, AT(const char *, made, COMM_NAME) = name;
    AT(int, made, COMM_NODES) = 2, AT(int, made, COMM_RANKS) = 8, AT(int, made, COMM_RANK) = 5;
    CALL(PLUGIN_INIT, made);
    return made;
}

#ifdef START_COLLECTIVE_CALL
static void enter(void *communicator, int operation, size_t count, int element, int root, bool is_captured) {
    void *info = calloc(1, INFO_SIZE);
    AT(void *, info, INFO_COMM) = communicator, AT(size_t, info, INFO_COUNT) = count;
    AT(int, info, INFO_OPERATION) = operation, AT(int, info, INFO_ELEMENT) = element, AT(int, info, INFO_ROOT) = root;
    CALL(START_GROUP_CALL, info, is_captured);
    CALL(operation == RECEIVE ? START_MESSAGE_CALL : START_COLLECTIVE_CALL, info, is_captured);
}
#else
static void enter(void *communicator, int operation, size_t count, int element, int root, bool is_captured) {
    void *plan = calloc(1, PLAN_SIZE), *task = calloc(1, TASK_SIZE + MESSAGE_SIZE);
    AT(void *, plan, PLAN_COMM) = communicator, AT(bool, plan, PLAN_IS_CAPTURED) = is_captured;
    if (operation == RECEIVE) {
        AT(void *, plan, PLAN_MESSAGES) = task, AT(int, task, MESSAGE_MASK) = AT(int, base, MASK);
    } else {
        AT(void *, plan, PLAN_TASKS) = task, AT(int, task, TASK_MASK) = AT(int, base, MASK);
        AT(int, task, TASK_OPERATION) = operation, AT(size_t, task, TASK_COUNT) = count;
        AT(int, task, TASK_ELEMENT) = element, AT(int, task, TASK_ROOT) = root;
    }
    CALL(START_GROUP, plan);
    CALL(START_TASKS, plan);
    CALL(STOP_TASKS, plan);
    CALL(STOP_GROUP, plan);
}
#endif

__attribute__((constructor)) static void play(void) {
    struct link_map *library;
    if (dlinfo(dlopen(LIBRARY, RTLD_NOW), RTLD_DI_LINKMAP, &library)) abort();
    base = library->l_addr;
#ifdef INIT_ENVIRONMENT
    CALL(INIT_ENVIRONMENT);
#endif
    /* NCCL closes the plug-in with its last communicator, and must find it again. */
    CALL(PLUGIN_FINALIZE, new_communicator(1, NULL));

    void *graphs = new_communicator(2, NULL);
    for (int replay = 0; replay < 2; replay++) enter(graphs, ALL_REDUCE, 1, FLOAT32, 0, true);

    void *world = new_communicator(0xfedcba9876543210, "world");
    enter(world, ALL_REDUCE, 1000, BFLOAT16, 0, false);
    enter(world, BROADCAST, 300, FLOAT32, 6, false);
    enter(world, ALL_REDUCE, 1ul << 33, FLOAT32, 0, false);
    enter(world, RECEIVE, 1, FLOAT32, 2, false);
}
