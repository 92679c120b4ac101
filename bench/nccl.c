/* Says how long the shim's NCCL plug-in takes for one all-reduce, in each version of the interface: the time of the
 * fake NCCL's call, less that of the same call with no plug-in. */
#include "nccl.h"
#include "timing.h"

int main(void) {
    static double times[BATCHES];
    struct communicator *world = ncclCommInitRank(1, 8, 0);
    /* The plug-in searches the names that it has seen, so a job's others come first. */
    static const char *const elements[] = {"ncclInt8", "ncclUint8", "ncclInt32", "ncclInt64", "ncclFloat16", "ncclBfloat16"};
    for (int index = 0; index < 6; index++) fake_nccl_collective(world, "Broadcast", 1, elements[index], false);
    for (int batch = 0; batch < BATCHES; batch++)
        times[batch] = TIME(fake_nccl_collective(world, "AllReduce", turn, "ncclFloat32", false));
    printf("{\"callNanos\": %f, \"plugin\": \"%s\"}\n", median(times, BATCHES), fake_nccl_plugin());
}
