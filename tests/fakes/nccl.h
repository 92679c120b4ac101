/* The fake NCCL's functions. Two have NCCL's names, and none its arguments. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct communicator *ncclCommInitRank(uint64_t id, int ranks, int rank);
void ncclCommDestroy(struct communicator *old);
/* `operation` and `element` are literals, as NCCL's are. */
void fake_nccl_collective(struct communicator *on, const char *operation, size_t count, const char *element, bool is_captured);
void fake_nccl_receive(struct communicator *on);
/* The name of the plug-in that was loaded, or "none". */
const char *fake_nccl_plugin(void);
