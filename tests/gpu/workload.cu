// CUDA work whose truth is known. Each mode prints its own account as a line of JSON.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include <cuda_runtime.h>
#include <mma.h>
#include <unistd.h>

#define CHECK(call) \
    if (cudaError_t error = (call)) fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)), exit(1)

typedef unsigned long long Nanos;
const Nanos MILLI = 1000000;
const size_t MIB = 1 << 20;

struct Span {
    Nanos start, end;
};
struct Log {
    unsigned count;
    Span spans[512];
};
__device__ Log logs[2];

__device__ Nanos device_time() {
    Nanos now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ void spin_and_log(Nanos length, Log &log) {
    Span span = {device_time(), 0};
    while ((span.end = device_time()) - span.start < length) {
    }
    log.spans[atomicAdd(&log.count, 1) % 512] = span;
}

__global__ void spin(Nanos length) { spin_and_log(length, logs[0]); }
__global__ void ncclDevKernel_LookAlike(Nanos length) { spin_and_log(length, logs[1]); }
__global__ void empty() {}

// Kernels of one stream run in turn, so the sums need no atomics.
__global__ void spin_and_count(Nanos length, Nanos *count_and_time) {
    Nanos start = device_time(), end;
    while ((end = device_time()) - start < length) {
    }
    count_and_time[0] += 1;
    count_and_time[1] += end - start;
}

__global__ void stream_through(float4 *data, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) data[i].x += 1;
}

// Before Volta there are no tensor cores, and it does nothing.
__global__ void multiply(float *out) {
#if __CUDA_ARCH__ >= 700
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, half, row_major> a;
    fragment<matrix_b, 16, 16, 16, half, col_major> b;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(a, __float2half(out[0]));
    fill_fragment(b, __float2half(out[1]));
    fill_fragment(sum, 0.0f);
    for (int i = 0; i < 20000; i++) mma_sync(sum, a, b, sum);
    store_matrix_sync(out + 256, sum, 16, mem_row_major);
#endif
}

static double host_seconds() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static void say_and_wait(const char *line) {
    puts(line);
    fflush(stdout);
    getchar();
}

static double union_seconds(Log &log) {
    std::sort(log.spans, log.spans + log.count, [](Span a, Span b) { return a.start < b.start; });
    Nanos covered = 0, reached = 0;
    for (unsigned i = 0; i < log.count; i++) {
        covered += std::max(log.spans[i].end, reached) - std::max(log.spans[i].start, reached);
        reached = std::max(log.spans[i].end, reached);
    }
    return covered * 1e-9;
}

template <typename Body> static cudaGraphExec_t capture(cudaStream_t stream, Body body) {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    body();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    return ready;
}

// Kernels alone, overlapping and in a graph, and every kind of copy but managed and peer-to-peer.
static void known() {
    char *device, *pinned, *passing, *pageable = (char *)calloc(8, MIB);
    cudaStream_t first, second;
    CHECK(cudaStreamCreate(&first));
    CHECK(cudaStreamCreate(&second));
    CHECK(cudaMalloc(&device, 64 * MIB));
    CHECK(cudaMallocHost(&pinned, 16 * MIB));
    CHECK(cudaHostAlloc(&passing, 4 * MIB, 0));
    CHECK(cudaHostRegister(pageable, 2 * MIB, 0));
    CHECK(cudaHostUnregister(pageable));
    CHECK(cudaFreeHost(passing));

    CHECK(cudaMemcpy(device, pageable, 8 * MIB, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpyAsync(device, pinned, 16 * MIB, cudaMemcpyHostToDevice, first));
    CHECK(cudaMemcpyAsync(pinned, device, 3 * MIB, cudaMemcpyDeviceToHost, first));
    CHECK(cudaMemcpyAsync(device + 32 * MIB, device, 5 * MIB, cudaMemcpyDeviceToDevice, first));
    CHECK(cudaMemsetAsync(device, 1, 7 * MIB, first));
    for (int i = 0; i < 5; i++) spin<<<1, 1, 0, first>>>(40 * MILLI);
    for (int i = 0; i < 3; i++) spin<<<1, 1, 0, second>>>(30 * MILLI);
    CHECK(cudaDeviceSynchronize());
    ncclDevKernel_LookAlike<<<1, 1, 0, first>>>(100 * MILLI);

    cudaGraphExec_t graph = capture(first, [&] {
        CHECK(cudaMemcpyAsync(device, pinned, MIB, cudaMemcpyHostToDevice, first));
        spin<<<1, 1, 0, first>>>(25 * MILLI);
        spin<<<1, 1, 0, first>>>(25 * MILLI);
    });
    for (int i = 0; i < 4; i++) CHECK(cudaGraphLaunch(graph, first));
    CHECK(cudaStreamSynchronize(first));

    static Log seen[2];
    CHECK(cudaMemcpyFromSymbol(seen, logs, sizeof seen));
    printf("{\"device\": {\"kernels\": %u, \"kernelSeconds\": %f, \"collectiveKernels\": %u, "
           "\"collectiveSeconds\": %f, \"hostToDeviceBytes\": %zu, \"deviceToHostBytes\": %zu, "
           "\"deviceToDeviceBytes\": %zu, \"filledBytes\": %zu}, \"copySplit\": {\"synchronousBytes\": %zu, "
           "\"asynchronousBytes\": %zu, \"pageableBytes\": %zu, \"pinnedBytes\": %zu}, "
           "\"totals\": {\"peakPinnedBytes\": %zu}}\n",
           seen[0].count, union_seconds(seen[0]), seen[1].count, union_seconds(seen[1]), 28 * MIB,
           3 * MIB + sizeof seen, 5 * MIB, 7 * MIB, 8 * MIB + sizeof seen, 28 * MIB, 8 * MIB + sizeof seen, 23 * MIB,
           22 * MIB);
}

static void one_long_kernel() {
    spin<<<1, 1>>>(MILLI);
    CHECK(cudaDeviceSynchronize());
    spin<<<1, 1>>>(3000 * MILLI);
    puts("launched");
    fflush(stdout);
    CHECK(cudaDeviceSynchronize());
    say_and_wait("done");
}

// The queue is never empty, so CUPTI's newest buffer always holds an unfinished record.
static void steady() {
    cudaEvent_t events[2];
    for (cudaEvent_t &event : events) CHECK(cudaEventCreate(&event));
    for (int i = 0; i < 100; i++) {
        spin<<<1, 1>>>(50 * MILLI);
        CHECK(cudaEventRecord(events[i % 2]));
        CHECK(cudaEventSynchronize(events[(i + 1) % 2]));
        if (i == 0) puts("launched"), fflush(stdout);
    }
    CHECK(cudaDeviceSynchronize());
}

// Keeps the memory or the tensor cores busy for a minute, unless it is ended first.
static void load(bool tensor) {
    const size_t bytes = 1024 * MIB;
    float4 *data;
    CHECK(cudaMalloc(&data, bytes));
    CHECK(cudaMemset(data, 0, bytes));
    puts("launched");
    fflush(stdout);
    for (double began = host_seconds(); host_seconds() - began < 60;) {
        for (int i = 0; i < 20; i++) {
            if (tensor) multiply<<<2048, 256>>>((float *)data);
            else stream_through<<<4096, 256>>>(data, bytes / sizeof *data);
        }
        CHECK(cudaGetLastError());
        CHECK(cudaDeviceSynchronize());
    }
}

static void identities() {
    int count = 0;
    if (cudaGetDeviceCount(&count)) count = 0;
    std::string line = "{\"uuids\": [";
    for (int ordinal = 0; ordinal < count; ordinal++) {
        cudaDeviceProp about;
        CHECK(cudaGetDeviceProperties(&about, ordinal));
        CHECK(cudaSetDevice(ordinal));
        CHECK(cudaFree(nullptr));
        line += ordinal ? ", \"" : "\"";
        for (unsigned char byte : about.uuid.bytes) line += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
        line += "\"";
    }
    say_and_wait((line + "]}").c_str());
}

// The median over batches, in microseconds, with the wait for the device included.
template <typename Body> static double cost_of(int batch, Body body) {
    std::vector<double> times;
    for (int round = 0; round < 41; round++) {
        double began = host_seconds();
        for (int i = 0; i < batch; i++) body();
        CHECK(cudaDeviceSynchronize());
        times.push_back((host_seconds() - began) * 1e6 / batch);
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

static void cost() {
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    auto launch = [&] { empty<<<1, 1, 0, stream>>>(); };
    cudaGraphExec_t graph = capture(stream, [&] {
        for (int i = 0; i < 100; i++) launch();
    });
    double per_launch = cost_of(2000, launch);
    double per_replay = cost_of(50, [&] { CHECK(cudaGraphLaunch(graph, stream)); });
    printf("{\"launch\": %f, \"replay\": %f, \"kernels\": %d}\n", per_launch, per_replay, 41 * (2000 + 50 * 100));
}

// Runs a million graph kernels for each line of input. They are just long enough for the shim's ring to keep up.
static void soak() {
    const int lengths[] = {50, 150, 300, 500};
    cudaStream_t stream;
    Nanos *sums, seen[2];
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMalloc(&sums, sizeof seen));
    CHECK(cudaMemset(sums, 0, sizeof seen));
    std::vector<cudaGraphExec_t> graphs;
    for (int length : lengths)
        graphs.push_back(capture(stream, [&] {
            for (int i = 0; i < length; i++) spin_and_count<<<1, 1, 0, stream>>>(3000, sums);
        }));
    for (int letter; (letter = getchar()) != EOF;) {
        if (letter != '\n') continue;
        double began = host_seconds();
        for (int round = 0; round < 1000; round++) {
            for (cudaGraphExec_t graph : graphs) CHECK(cudaGraphLaunch(graph, stream));
            CHECK(cudaStreamSynchronize(stream));
        }
        double seconds = host_seconds() - began;
        size_t free_bytes, total_bytes;
        CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
        CHECK(cudaMemcpy(seen, sums, sizeof seen, cudaMemcpyDeviceToHost));
        printf("{\"pid\": %d, \"kernels\": %llu, \"kernelSeconds\": %f, \"lapSeconds\": %f, \"usedBytes\": %zu}\n",
               (int)getpid(), seen[0], seen[1] * 1e-9, seconds, total_bytes - free_bytes);
        fflush(stdout);
    }
}

int main(int argc, char **argv) {
    std::string mode = argc > 1 ? argv[1] : "";
    if (mode == "known") known();
    else if (mode == "long") one_long_kernel();
    else if (mode == "steady") steady();
    else if (mode == "memory" || mode == "tensor") load(mode == "tensor");
    else if (mode == "identities") identities();
    else if (mode == "cost") cost();
    else if (mode == "soak") soak();
    else return fputs("usage: workload known|long|steady|memory|tensor|identities|cost|soak\n", stderr), 2;
}
