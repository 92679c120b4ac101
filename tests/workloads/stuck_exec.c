/* usage: stuck_exec FILE
 *
 * A rank that gets stuck inside exec, where it holds the locks that its files in /proc take. Its memory map is
 * locked by a wait for a FUSE file whose server, like a lost NFS server, never answers a read.
 * Prints "init", waits for a line, and prints "stuck" just before that exec. Needs a mount namespace of its own. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "stub_mpi.h"

static int read_began[2];

static void answer(int device, const struct fuse_in_header *request, int error, void *body, size_t size) {
    struct fuse_out_header header = {.len = sizeof header + size, .error = -error, .unique = request->unique};
    struct iovec parts[] = {{&header, sizeof header}, {body, size}};
    if (writev(device, parts, 2) < 0) perror("answer");
}

static void serve(int device) {
    static struct fuse_in_header request[4096];
    struct fuse_init_out init = {.major = 7, .minor = 26, .max_write = 4096};
    struct fuse_attr_out file = {.attr_valid = 3600, .attr = {.ino = 1, .size = 4096, .mode = S_IFREG | 0444}};
    struct fuse_open_out opened = {.open_flags = FOPEN_DIRECT_IO};
    while (read(device, request, sizeof request) > 0) {
        switch (request->opcode) {
        case FUSE_INIT: answer(device, request, 0, &init, sizeof init); break;
        case FUSE_GETATTR: answer(device, request, 0, &file, sizeof file); break;
        case FUSE_OPEN: answer(device, request, 0, &opened, sizeof opened); break;
        case FUSE_READ: dprintf(read_began[1], "x"); break;
        default: answer(device, request, ENOSYS, NULL, 0);
        }
    }
}

static int fault(void *page) { return *(volatile char *)page; }

/* Mapping a file that is open for direct I/O waits for its pages, with the memory map locked. */
static int map_again(void *file) { return mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, *(int *)file, 0) == MAP_FAILED; }

static int is_blocked(pid_t pid) {
    char path[64], text[512] = "";
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    int status = open(path, O_RDONLY);
    int found = read(status, text, sizeof text - 1) > 0 && strstr(text, "State:\tD");
    close(status);
    return found;
}

static int get_stuck(const char *path) {
    static _Alignas(16) char stacks[2][1 << 16];
    struct stat found;
    char byte;
    int file = open(path, O_RDONLY);
    if (fstat(file, &found) != 0) return perror(path), 1;
    void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0);
    /* A later page fault could wait for the lock before exec does. */
    memset(stacks, 0, sizeof stacks);
    is_blocked(getpid());
    clone(fault, stacks[0] + sizeof stacks[0], CLONE_VM, page);
    if (read(read_began[0], &byte, 1) != 1) return 1;
    dprintf(1, "stuck\n");
    pid_t writer = clone(map_again, stacks[1] + sizeof stacks[1], CLONE_VM, &file);
    while (!is_blocked(writer)) sched_yield();
    return execve("/bin/true", (char *[]){"true", NULL}, environ);
}

int main(int argc, char **argv) {
    char options[128];
    int device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    snprintf(options, sizeof options, "fd=%d,rootmode=100000,user_id=0,group_id=0", device);
    if (argc != 2 || pipe(read_began) != 0 || mount("hung", argv[1], "fuse", 0, options) != 0) return perror("mount"), 1;
    if (fork() == 0) {
        /* The server's end releases the rank. */
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        serve(device);
        return 0;
    }
    close(device);
    MPI_Init(&argc, &argv);
    dprintf(1, "init\n");
    getchar();
    return get_stuck(argv[1]);
}
