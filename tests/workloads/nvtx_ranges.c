/* Makes every kind of NVTX range, with one MPI call in each place that tells them apart.
 * With an argument it misuses them instead. It prints the levels that NVTX gave. */
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stub_mpi.h"

#define EVENT(kind, field, value) \
    &(nvtxEventAttributes_t){NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE, .messageType = NVTX_MESSAGE_TYPE_##kind, .message.field = value}

static nvtxRangeId_t handed;

static void *other_thread(void *unused) {
    nvtxRangeEnd(handed);
    nvtxRangePushA("left open");
    return unused;
}

static void misuse(void) {
    printf("{\"pop\":%d}\n", nvtxRangePop());
    nvtxRangePushA("kept");
    nvtxRangePushA(NULL), nvtxRangePushW(NULL), nvtxRangePushEx(NULL);
    nvtxRangePop(), nvtxRangePop(), nvtxRangePop();
    nvtxRangeEnd(nvtxRangeStartA(""));
    nvtxRangeEnd(0);
    for (int i = 0; i < 1099; i++) nvtxRangePushA("deep");
    for (int i = 0; i < 1099; i++) nvtxRangePop();
    MPI_Barrier(0);
    nvtxRangePop();
    MPI_Barrier(0);
}

int main(int argc, char **argv) {
    if (argv[argc > 1 ? 1 : argc]) return misuse(), 0;
    nvtxDomainHandle_t domain = nvtxDomainCreateA("lib"), wide = nvtxDomainCreateW(L"λ");
    nvtxStringHandle_t registered = nvtxDomainRegisterStringA(domain, "registered");
    nvtxMarkA("no range");

    int levels[6];
    levels[0] = nvtxRangePushA("outer");
    levels[1] = nvtxDomainRangePushEx(domain, EVENT(REGISTERED, registered, registered));
    levels[2] = nvtxRangePushW(L"wide é 🙂");
    MPI_Barrier(0);
    levels[3] = nvtxDomainRangePop(domain);
    MPI_Barrier(0);
    levels[4] = nvtxRangePop();
    MPI_Barrier(0);
    levels[5] = nvtxRangePop();
    printf("{\"levels\":[%d,%d,%d,%d,%d,%d]}\n", levels[0], levels[1], levels[2], levels[3], levels[4], levels[5]);
    fflush(stdout);

    nvtxRangePushEx(EVENT(ASCII, ascii, "outer")), nvtxRangePop();
    nvtxRangeId_t first = nvtxRangeStartW(L"overlap");
    MPI_Barrier(0);
    nvtxRangeId_t second = nvtxDomainRangeStartEx(wide, EVENT(REGISTERED, registered, nvtxDomainRegisterStringW(wide, L"w")));
    nvtxRangeEnd(first);
    MPI_Barrier(0), MPI_Barrier(0);
    nvtxDomainRangeEnd(wide, second);
    nvtxRangeEnd(nvtxRangeStartEx(EVENT(UNICODE, unicode, L"overlap")));

    pthread_t thread;
    handed = nvtxRangeStartA("handed");
    pthread_create(&thread, NULL, other_thread, NULL), pthread_join(thread, NULL);
    MPI_Barrier(0);

    if (fork() == 0) {
        nvtxDomainRangePushEx(domain, EVENT(REGISTERED, registered, registered)), nvtxDomainRangePop(domain);
        return 0;
    }
    wait(NULL);
    nvtxDomainDestroy(domain);
    return 0;
}
