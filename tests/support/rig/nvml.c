/* A stand-in for libnvidia-ml.so.1 that the real pynvml loads.
 *
 * It answers from the text file /run/rig/nvml, which machine.py writes:
 *   driver VERSION CUDA INIT_ERROR HANG
 *   gpu TOTAL USED MAJOR MINOR LOST ECC REMAP_FAILED COMPUTE_MODE MIG THROTTLE NVLINKS P2P
 *       LINKS_DOWN PCIE_WIDTH FABRIC_STATE FABRIC_STATUS INSTANCES HANGS NAME
 *   process GPU PID BYTES
 * A function that is not here is FunctionNotFound to pynvml, as with an old driver.
 */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, UNINITIALIZED = 1, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9, LOST = 15 };
enum { MAX_GPUS = 64, MAX_INSTANCES = 7, MAX_PROCESSES = 1024, FOREIGN_PIDS = 3000000 };

typedef unsigned long long u64;
typedef struct {
    u64 total, used, ecc, throttle;
    int major, minor, lost, remap_failed, compute_mode, mig, nvlinks, p2p;
    int links_down, pcie_width, fabric_state, fabric_status, instances, hangs;
    char name[96];
} Gpu;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { char cluster[16]; int status; unsigned clique; unsigned char state; } Fabric;

static Gpu gpus[MAX_GPUS * (1 + MAX_INSTANCES)]; /* the MIG instances follow the GPUs */
static struct { int gpu; Process info; } processes[MAX_PROCESSES];
static int gpu_count, process_count, cuda, init_error, hang;
static char driver[80];

static int load(void) {
    FILE *file = fopen("/run/rig/nvml", "r");
    char line[512];
    if (!file) return NOT_LOADED;
    gpu_count = process_count = 0;
    while (fgets(line, sizeof line, file) && gpu_count < MAX_GPUS && process_count < MAX_PROCESSES) {
        Gpu *g = &gpus[gpu_count];
        Process *p = &processes[process_count].info;
        sscanf(line, "driver %79s %d %d %d", driver, &cuda, &init_error, &hang);
        gpu_count += 19 == sscanf(line, "gpu %llu %llu %d %d %d %llu %d %d %d %llu %d %d %d %d %d %d %d %d %95[^\n]",
            &g->total, &g->used, &g->major, &g->minor, &g->lost, &g->ecc, &g->remap_failed,
            &g->compute_mode, &g->mig, &g->throttle, &g->nvlinks, &g->p2p,
            &g->links_down, &g->pcie_width, &g->fabric_state, &g->fabric_status, &g->instances, &g->hangs, g->name);
        process_count += 3 == sscanf(line, "process %d %u %llu", &processes[process_count].gpu, &p->pid, &p->bytes);
    }
    fclose(file);
    while (hang) pause();
    return init_error;
}

static int has_ecc(Gpu *g) { return !strstr(g->name, "GeForce"); }
static int alive(Process *p) { return p->pid > FOREIGN_PIDS || !kill(p->pid, 0) || errno == EPERM; }

static u64 used(Gpu *g) {
    u64 bytes = g->used;
    for (int i = 0; i < process_count; i++)
        if (processes[i].gpu == g - gpus && !alive(&processes[i].info)) bytes -= processes[i].info.bytes;
    return bytes;
}

int nvmlInitWithFlags(unsigned flags) { return load(); }
int nvmlInit_v2(void) { return load(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned n) { snprintf(out, n, "%s", driver); return init_error ? UNINITIALIZED : OK; }
int nvmlSystemGetNVMLVersion(char *out, unsigned n) { snprintf(out, n, "%d.%s", cuda / 1000, driver); return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = cuda; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = cuda; return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = gpu_count; return init_error ? UNINITIALIZED : OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) {
    if (init_error) return UNINITIALIZED;
    if (index >= gpu_count) return INVALID;
    while (gpus[index].hangs) pause();
    *out = &gpus[index];
    return gpus[index].lost ? LOST : OK;
}

int nvmlDeviceGetUUID(Gpu *g, char *out, unsigned n) {
    snprintf(out, n, "%s-%08x-0000-4000-8000-000000000000", g - gpus < MAX_GPUS ? "GPU" : "MIG",
        0xa0000000u + 0x01111111u * (unsigned)(g - gpus));
    return OK;
}

int nvmlDeviceGetPciInfo_v3(Gpu *g, Pci *out) {
    out->bus = 0x10 + 3 * (g - gpus);
    snprintf(out->legacy, sizeof out->legacy, "0000:%02X:00.0", out->bus & 0xff);
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", out->bus & 0xff);
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *g, unsigned *count, Process *out) {
    unsigned room = out ? *count : 0;
    *count = 0;
    for (int i = 0; i < process_count; i++)
        if (processes[i].gpu == g - gpus && alive(&processes[i].info) && (*count)++ < room) out[*count - 1] = processes[i].info;
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetRemappedRows(Gpu *g, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = *pending = 0;
    *uncorrected = *failed = g->remap_failed;
    return has_ecc(g) && g->major >= 8 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkState(Gpu *g, unsigned link, unsigned *out) {
    *out = link >= g->links_down;
    return !g->nvlinks ? NOT_SUPPORTED : link < g->nvlinks ? OK : INVALID;
}

int nvmlDeviceGetP2PStatus(Gpu *a, Gpu *b, int capability, int *out) {
    const int nvlink = 2;
    *out = (capability == nvlink ? a->nvlinks && b->nvlinks : a->p2p && b->p2p) ? 0 : 1;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *g, unsigned index, Gpu **out) {
    if (index >= g->instances) return NOT_FOUND;
    *out = &gpus[MAX_GPUS + (g - gpus) * MAX_INSTANCES + index];
    **out = (Gpu){.total = g->total / g->instances};
    return OK;
}

int nvmlDeviceGetGpuFabricInfo(Gpu *g, Fabric *out) {
    *out = (Fabric){.status = g->fabric_status, .state = g->fabric_state};
    return OK;
}

int nvmlDeviceGetName(Gpu *g, char *out, unsigned n) { snprintf(out, n, "%s", g->name); return OK; }
int nvmlDeviceGetIndex(Gpu *g, unsigned *out) { *out = g - gpus; return OK; }
int nvmlDeviceGetMinorNumber(Gpu *g, unsigned *out) { *out = g - gpus; return OK; }
int nvmlDeviceGetCudaComputeCapability(Gpu *g, int *major, int *minor) { *major = g->major; *minor = g->minor; return OK; }
int nvmlDeviceGetMemoryInfo(Gpu *g, Memory *out) { *out = (Memory){g->total, g->total - used(g), used(g)}; return g->total ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMemoryInfo_v2(Gpu *g, Memory2 *out) { *out = (Memory2){out->version, g->total, 0, g->total - used(g), used(g)}; return g->total ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu *g, unsigned *count, Process *out) { *count = 0; return OK; }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Gpu *g, unsigned *count, Process *out) { *count = 0; return OK; }
int nvmlDeviceGetUtilizationRates(Gpu *g, unsigned *out) { out[0] = out[1] = 0; return OK; }
int nvmlDeviceGetTemperature(Gpu *g, int sensor, unsigned *out) { *out = g->throttle & 0x60 ? 92 : 34; return OK; }
int nvmlDeviceGetComputeMode(Gpu *g, int *out) { *out = g->compute_mode; return OK; }
int nvmlDeviceGetPersistenceMode(Gpu *g, int *out) { *out = 1; return OK; }
int nvmlDeviceGetEccMode(Gpu *g, int *now, int *pending) { *now = *pending = 1; return has_ecc(g) ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetTotalEccErrors(Gpu *g, int uncorrected, int counter, u64 *out) { *out = uncorrected ? g->ecc : 0; return has_ecc(g) ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetRetiredPagesPendingStatus(Gpu *g, int *out) { *out = 0; return has_ecc(g) && g->major < 8 ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMigMode(Gpu *g, unsigned *now, unsigned *pending) { *now = *pending = g->mig; return g->mig || (g->major >= 8 && g->nvlinks) ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(Gpu *g, unsigned *out) { *out = g->mig ? MAX_INSTANCES : 0; return OK; }
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *g, u64 *out) { *out = g->throttle; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *g, u64 *out) { *out = g->throttle; return OK; }
int nvmlDeviceGetTopologyCommonAncestor(Gpu *a, Gpu *b, int *out) { *out = 30; return OK; }
int nvmlDeviceGetCurrPcieLinkWidth(Gpu *g, unsigned *out) { *out = g->pcie_width; return OK; }
int nvmlDeviceGetMaxPcieLinkWidth(Gpu *g, unsigned *out) { *out = 16; return OK; }
