/* A stand-in for libnvidia-ml, compiled against NVIDIA's nvml.h.
 *
 * Every call reads the file that FAKE_NVML names, so a test can change the answers of a running
 * library. Each line is a key and its value, and the last line for a key counts:
 *
 *     init ok                  cards a b            (the cards' names, in NVML's order)
 *     a.handle ok              a.uuid GPU-...       a.name Tesla T4
 *     a.pci 00000000:3B:00.0   a.minor 2            a.utilization 37
 *     a.memory USED TOTAL      a.power MILLIWATTS   a.temperature 61
 *     a.compute PID:BYTES ...  a.mps ...            a.graphics ...
 *     a.mig m - n              (instances by place; they have keys like a card's)
 *     a.growing yes            (two counts of processes in three are out of date)
 *
 * A missing key is NOT_SUPPORTED. In place of any value, "hang" blocks until the value changes,
 * "crash" is a segmentation fault, and "error N" returns N. Each start appends the process's ID to
 * the file that FAKE_NVML_STARTS names.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { VALUE_BYTES = 8192, MOST_DEVICES = 64, MOST_WORDS = 512 };

struct nvmlDevice_st {
    char name[32];
};

typedef char value_t[VALUE_BYTES];

#define TRY(call)                                                                                  \
    do {                                                                                           \
        nvmlReturn_t status = (call);                                                              \
        if (status != NVML_SUCCESS) return status;                                                 \
    } while (0)

static int look_up(const char *key, value_t value) {
    const char *path = getenv("FAKE_NVML");
    FILE *script = path ? fopen(path, "re") : NULL;
    if (!script) return 0;
    int found = 0;
    size_t length = strlen(key);
    for (value_t line; fgets(line, sizeof line, script);) {
        line[strcspn(line, "\n")] = 0;
        if (strncmp(line, key, length) == 0 && (line[length] == ' ' || line[length] == 0)) {
            strcpy(value, line + length + (line[length] == ' '));
            found = 1;
        }
    }
    fclose(script);
    return found;
}

/* The value of a device's key, or of a global one, once any scripted fault has been played. */
static nvmlReturn_t answer(nvmlDevice_t device, const char *field, value_t value) {
    char key[64];
    snprintf(key, sizeof key, "%s%s%s", device ? device->name : "", device ? "." : "", field);
    for (;;) {
        if (!look_up(key, value)) return NVML_ERROR_NOT_SUPPORTED;
        if (strcmp(value, "hang") != 0) break;
        usleep(50000);
    }
    if (strcmp(value, "crash") == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    int code;
    return sscanf(value, "error %d", &code) == 1 ? (nvmlReturn_t)code : NVML_SUCCESS;
}

static unsigned split(char *value, char *words[MOST_WORDS]) {
    unsigned count = 0;
    char *rest;
    for (char *word = strtok_r(value, " ", &rest); word && count < MOST_WORDS; word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    return count;
}

/* A handle stays with its device when the indices shift, as NVML's do. */
static nvmlDevice_t handle(const char *name) {
    static struct nvmlDevice_st devices[MOST_DEVICES];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    nvmlDevice_t device = devices;
    while (device->name[0] && strcmp(device->name, name) != 0)
        if (++device == devices + MOST_DEVICES) abort();
    if (!device->name[0]) snprintf(device->name, sizeof device->name, "%s", name);
    pthread_mutex_unlock(&lock);
    return device;
}

static nvmlReturn_t text(nvmlDevice_t device, const char *field, char *out, unsigned room) {
    value_t value;
    TRY(answer(device, field, value));
    if (strlen(value) >= room) return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(out, value);
    return NVML_SUCCESS;
}

static nvmlReturn_t number(nvmlDevice_t device, const char *field, unsigned *out) {
    value_t value;
    TRY(answer(device, field, value));
    *out = (unsigned)strtoul(value, NULL, 0);
    return NVML_SUCCESS;
}

static nvmlReturn_t count_of(nvmlDevice_t device, const char *field, unsigned *count) {
    value_t value;
    char *words[MOST_WORDS];
    TRY(answer(device, field, value));
    *count = split(value, words);
    return NVML_SUCCESS;
}

static nvmlReturn_t device_at(nvmlDevice_t parent, const char *field, unsigned index, nvmlDevice_t *device) {
    value_t value;
    char *words[MOST_WORDS];
    TRY(answer(parent, field, value));
    if (index >= split(value, words)) return NVML_ERROR_INVALID_ARGUMENT;
    if (strcmp(words[index], "-") == 0) return NVML_ERROR_NOT_FOUND;
    *device = handle(words[index]);
    return answer(*device, "handle", value);
}

static nvmlReturn_t processes(nvmlDevice_t device, const char *field, unsigned *count, nvmlProcessInfo_t *infos) {
    static __thread unsigned counts;
    value_t value, growing;
    char *words[MOST_WORDS];
    TRY(answer(device, field, value));
    unsigned room = *count;
    *count = split(value, words);
    if (*count > room) {
        if (!infos && answer(device, "growing", growing) == NVML_SUCCESS && ++counts % 3 != 0) *count = 1;
        return NVML_ERROR_INSUFFICIENT_SIZE;
    }
    for (unsigned i = 0; i < *count; i++) {
        infos[i] = (nvmlProcessInfo_t){.gpuInstanceId = ~0u, .computeInstanceId = ~0u};
        if (sscanf(words[i], "%u:%llu", &infos[i].pid, &infos[i].usedGpuMemory) != 2) abort();
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) {
    const char *path = getenv("FAKE_NVML_STARTS");
    FILE *starts = path ? fopen(path, "ae") : NULL;
    if (starts) {
        fprintf(starts, "%d\n", getpid());
        fclose(starts);
    }
    value_t value;
    return answer(NULL, "init", value);
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return nvmlInit_v2();
}

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { return count_of(NULL, "cards", count); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    return device_at(NULL, "cards", index, device);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned room) {
    return text(device, "uuid", uuid, room);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned room) {
    return text(device, "name", name, room);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) { return number(device, "minor", minor); }

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    *pci = (nvmlPciInfo_t){0};
    TRY(text(device, "pci", pci->busId, sizeof pci->busId));
    if (sscanf(pci->busId, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device) != 3) abort();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    rates->memory = 0;
    return number(device, "utilization", &rates->gpu);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    value_t value;
    TRY(answer(device, "memory", value));
    if (sscanf(value, "%llu %llu", &memory->used, &memory->total) != 2) abort();
    memory->reserved = 0;
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *power) { return number(device, "power", power); }

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *celsius) {
    return sensor == NVML_TEMPERATURE_GPU ? number(device, "temperature", celsius) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {
    return processes(device, "compute", count, infos);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                        nvmlProcessInfo_t *infos) {
    return processes(device, "mps", count, infos);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {
    return processes(device, "graphics", count, infos);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    value_t value;
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return answer(device, "mig", value);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    return count_of(device, "mig", count);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *instance) {
    return device_at(device, "mig", index, instance);
}
