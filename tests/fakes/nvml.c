/* A stand-in for libnvidia-ml, compiled against NVIDIA's nvml.h.
 *
 * Every call reads the file that FAKE_NVML names, so a test can change the answers of a running
 * library. Each line is a key and its value, and the last line for a key counts:
 *
 *     init ok                  cards a b            (the cards' names, in NVML's order)
 *     a.handle ok              a.uuid GPU-...       a.name Tesla T4
 *     a.pci 00000000:3B:00.0   a.minor 2            a.utilization 37 [MEMORY]
 *     a.memory USED TOTAL      a.power MILLIWATTS   a.temperature 61
 *     a.compute PID:BYTES ...  a.mps ...            a.graphics ...
 *     a.mig m - n              (instances by place; they have keys like a card's)
 *     a.growing yes            (two counts of processes in three are out of date)
 *     version 580.1            record 32            (the bytes in a process's record)
 *     a.limit MILLIWATTS       a.energy MILLIJOULES a.clocks SM_MHZ MEMORY_MHZ
 *     a.throttle MASK          a.remap PENDING FAILED
 *     a.fields PENDING FAILED  (the same as field values)
 *     a.ecc CORRECTED UNCORRECTED                   a.samples PID:PERCENT ...
 *     m.instance GPU COMPUTE   (an instance's IDs)
 *     a.gpm BUSY SM OCCUPANCY TENSOR DRAM           (percentages; a.gpm3 for GPU instance 3)
 *     a.xids 31 43:GPU:COMPUTE (a listener hears each that is added after it registered)
 *
 * A missing key is NOT_SUPPORTED. In place of any value, "hang" blocks until the value changes,
 * "crash" is a segmentation fault, and "error N" returns N. Each start appends the process's ID to
 * the file that FAKE_NVML_STARTS names, and keeps a shared lock on it, as the real library keeps its
 * device files open. Each key that a call reads is appended to the file that FAKE_NVML_CALLS names.
 * With -DWITHOUT_V3 the lists of processes have only their older symbols.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { VALUE_BYTES = 8192, MOST_DEVICES = 64, MOST_WORDS = 512 };

struct nvmlDevice_st {
    char name[32];
};

struct nvmlEventSet_st {
    nvmlDevice_t device;
    unsigned heard;
};

struct nvmlGpmSample_st {
    double percents[5];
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

static FILE *log_file(const char *variable) {
    const char *path = getenv(variable);
    return path ? fopen(path, "ae") : NULL;
}

/* The value of a device's key, or of a global one, once any scripted fault has been played. */
static nvmlReturn_t answer(nvmlDevice_t device, const char *field, value_t value) {
    char key[64];
    snprintf(key, sizeof key, "%s%s%s", device ? device->name : "", device ? "." : "", field);
    FILE *calls = log_file("FAKE_NVML_CALLS");
    if (calls) {
        fprintf(calls, "%s\n", key);
        fclose(calls);
    }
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

/* One of a value's two numbers. */
static nvmlReturn_t either(nvmlDevice_t device, const char *field, int second, unsigned *out) {
    value_t value;
    unsigned numbers[2];
    TRY(answer(device, field, value));
    if (sscanf(value, "%u %u", &numbers[0], &numbers[1]) != 2) abort();
    *out = numbers[second];
    return NVML_SUCCESS;
}

static nvmlReturn_t long_number(nvmlDevice_t device, const char *field, unsigned long long *out) {
    value_t value;
    TRY(answer(device, field, value));
    *out = strtoull(value, NULL, 0);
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
        if (answer(device, "growing", growing) == NVML_SUCCESS && ++counts % 3 != 0) *count = 1;
        return NVML_ERROR_INSUFFICIENT_SIZE;
    }
    unsigned bytes = sizeof *infos;
    number(NULL, "record", &bytes);
    for (unsigned i = 0; i < *count; i++) {
        nvmlProcessInfo_t *info = memset((char *)infos + i * bytes, 0, bytes);
        info->gpuInstanceId = info->computeInstanceId = ~0u;
        if (sscanf(words[i], "%u:%llu", &info->pid, &info->usedGpuMemory) != 2) abort();
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) {
    FILE *starts = log_file("FAKE_NVML_STARTS");
    if (starts) {
        flock(fileno(starts), LOCK_SH);
        fprintf(starts, "%d\n", getpid());
        fflush(starts);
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
    value_t value;
    TRY(answer(device, "utilization", value));
    rates->memory = 5;
    char *rest;
    rates->gpu = strtoul(value, &rest, 0);
    sscanf(rest, "%u", &rates->memory);
    return NVML_SUCCESS;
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

#define LIST(name, field)                                                                          \
    nvmlReturn_t name(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {            \
        return processes(device, field, count, infos);                                             \
    }

#ifdef WITHOUT_V3
LIST(nvmlDeviceGetComputeRunningProcesses_v2, "compute")
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, "mps")
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics")
#else
LIST(nvmlDeviceGetComputeRunningProcesses_v3, "compute")
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, "mps")
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics")
#endif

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

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) { return either(device, "instance", 0, id); }

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
    return either(device, "instance", 1, id);
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned room) { return text(NULL, "version", version, room); }

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *limit) {
    return number(device, "limit", limit);
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *energy) {
    return long_number(device, "energy", energy);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *megahertz) {
    if (type != NVML_CLOCK_SM && type != NVML_CLOCK_MEM) return NVML_ERROR_INVALID_ARGUMENT;
    return either(device, "clocks", type == NVML_CLOCK_MEM, megahertz);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *mask) {
    return long_number(device, "throttle", mask);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *errors) {
    unsigned count;
    if (counter != NVML_VOLATILE_ECC) return NVML_ERROR_INVALID_ARGUMENT;
    TRY(either(device, "ecc", type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED, &count));
    *errors = count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected,
                                       unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = 0;
    TRY(either(device, "remap", 0, pending));
    return either(device, "remap", 1, failed);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    for (nvmlFieldValue_t *it = values; it < values + count; it++) {
        if (it->fieldId != NVML_FI_DEV_REMAPPED_PENDING && it->fieldId != NVML_FI_DEV_REMAPPED_FAILURE) abort();
        it->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        it->nvmlReturn = either(device, "fields", it->fieldId == NVML_FI_DEV_REMAPPED_FAILURE, &it->value.uiVal);
    }
    return NVML_SUCCESS;
}

/* As some drivers do, it always counts a hundred entries, and leaves the spare ones empty. */
nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, unsigned long long since) {
    value_t value;
    char *words[MOST_WORDS];
    struct timespec now;
    TRY(answer(device, "samples", value));
    clock_gettime(CLOCK_REALTIME, &now);
    unsigned long long micros = now.tv_sec * 1000000ull + now.tv_nsec / 1000;
    unsigned found = split(value, words), room = *count;
    if (found == 0 || since >= micros) return NVML_ERROR_NOT_FOUND;
    *count = 100;
    if (!samples || room < *count) return NVML_ERROR_INSUFFICIENT_SIZE;
    memset(samples, 0, *count * sizeof *samples);
    for (unsigned i = 0; i < found; i++) {
        samples[i].timeStamp = micros;
        if (sscanf(words[i], "%u:%u", &samples[i].pid, &samples[i].smUtil) != 2) abort();
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    value_t value;
    if (support->version != NVML_GPM_SUPPORT_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    support->isSupportedDevice = answer(device, "gpm", value) != NVML_ERROR_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    return (*sample = calloc(1, sizeof **sample)) ? NVML_SUCCESS : NVML_ERROR_MEMORY;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample);
    return NVML_SUCCESS;
}

static nvmlReturn_t take_sample(nvmlDevice_t device, const char *field, nvmlGpmSample_t sample) {
    value_t value;
    double *p = sample->percents;
    TRY(answer(device, field, value));
    if (sscanf(value, "%lf %lf %lf %lf %lf", p, p + 1, p + 2, p + 3, p + 4) != 5) abort();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) { return take_sample(device, "gpm", sample); }

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned instance, nvmlGpmSample_t sample) {
    char field[16];
    snprintf(field, sizeof field, "gpm%u", instance);
    return take_sample(device, field, sample);
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    static const unsigned ids[] = {NVML_GPM_METRIC_GRAPHICS_UTIL, NVML_GPM_METRIC_SM_UTIL, NVML_GPM_METRIC_SM_OCCUPANCY,
                                   NVML_GPM_METRIC_ANY_TENSOR_UTIL, NVML_GPM_METRIC_DRAM_BW_UTIL};
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (request->sample1 == request->sample2) return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
        unsigned i = 0;
        while (i < 5 && ids[i] != metric->metricId) i++;
        metric->nvmlReturn = i < 5 ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        if (i < 5) metric->value = request->sample2->percents[i];
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    return (*set = calloc(1, sizeof **set)) ? NVML_SUCCESS : NVML_ERROR_MEMORY;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    if (types != nvmlEventTypeXidCriticalError || set->device) return NVML_ERROR_INVALID_ARGUMENT;
    set->device = device;
    return count_of(device, "xids", &set->heard);
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned milliseconds) {
    for (unsigned waited = 0; waited <= milliseconds; waited += 100) {
        value_t value;
        char *words[MOST_WORDS];
        TRY(answer(set->device, "xids", value));
        if (split(value, words) > set->heard) {
            *event = (nvmlEventData_t){set->device, nvmlEventTypeXidCriticalError, 0, ~0u, ~0u};
            sscanf(words[set->heard++], "%llu:%u:%u", &event->eventData, &event->gpuInstanceId, &event->computeInstanceId);
            return NVML_SUCCESS;
        }
        usleep(100000);
    }
    return NVML_ERROR_TIMEOUT;
}
