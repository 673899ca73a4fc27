/* As much of libcuda.so.1 and libnvidia-ml.so.1 as the real cuda-bindings and pynvml need for a checkpoint.
 *
 * Files in $STAND_IN_DRIVER play the kernel module:
 *   version, gpus    the driver's version; a line "UUID MiB MIG model" for each GPU
 *   memory-PID       a process's device memory. It is mapped shared, so it is gone only if we let it go
 *   holds-PID        "UUID bytes" while that memory exists
 *   request-PID      a call from another process, which a thread in this one answers in answer-PID
 *   fail-CALL[-PID]  the result that the call returns instead of doing its work
 *   calls            a line for each call that changes a process
 *   stall            the next copy renames it to "stalled", and runs for as long as that exists
 *   ignore-moves, other-pid-namespace    two things that real drivers do
 *
 * As with the real driver, a process's state lives in its own memory, and only its own thread can change it.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, NOT_INITIALIZED = 3, NO_DEVICE = 100, ILLEGAL_STATE = 401, NOT_READY = 600 };
enum { RUNNING, LOCKED, CHECKPOINTED };
enum { STATE, LOCK, CHECKPOINT, RESTORE, UNLOCK };
enum { MOST = 8, PATIENCE_MS = 60000 };

struct pair { unsigned char old[16], new[16]; };
struct lock_args { unsigned timeout_ms; char reserved[60]; };
struct restore_args { struct pair *pairs; unsigned count; char reserved[52]; };
struct request { int action; unsigned timeout_ms, count; struct pair pairs[MOST]; };
struct gpu { char uuid[41], model[64]; unsigned long long mib; unsigned mig; };

static const char *path(const char *format, ...) {
    static __thread char paths[4][512], turn;
    char *result = paths[turn++ & 3];
    int used = sprintf(result, "%s/", getenv("STAND_IN_DRIVER"));
    va_list arguments;
    va_start(arguments, format);
    vsprintf(result + used, format, arguments);
    return result;
}

static int load(const char *name, void *data, size_t size) {
    int file = open(name, O_RDONLY), length = file < 0 ? 0 : read(file, data, size);
    if (file >= 0) close(file);
    return length;
}

static void store(const char *name, const void *data, size_t size) {
    const char *draft = path("draft-%d", gettid());
    int file = open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    write(file, data, size);
    close(file);
    rename(draft, name);
}

static int read_gpus(struct gpu *gpus) {
    FILE *file = fopen(path("gpus"), "r");
    int count = 0;
    for (struct gpu *g = gpus; fscanf(file, "%s %llu %u %[^\n]", g->uuid, &g->mib, &g->mig, g->model) == 4; g++)
        count++;
    fclose(file);
    return count;
}

static int find(const struct gpu *gpus, int count, const unsigned char *uuid) {
    char text[41] = "GPU", *end = text + 3;
    for (int i = 0; i < 16; i++) end += sprintf(end, 0x551 >> i & 1 ? "-%02x" : "%02x", uuid[i]);
    while (count-- && strcmp(gpus[count].uuid, text)) continue;
    return count;
}

/* In the job. */

static struct gpu seen[MOST];
static int seen_count, current, state, initialised_by;
static unsigned char *memory, *staged;
static size_t size;
static pthread_mutex_t work = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t unlocked = PTHREAD_COND_INITIALIZER;

static void allocate(void) {
    char line[80];
    int file = open(path("memory-%d", getpid()), O_RDWR | O_CREAT | O_TRUNC, 0600);
    ftruncate(file, size);
    memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    store(path("holds-%d", getpid()), line, sprintf(line, "%s %zu", seen[current].uuid, size));
}

/* Every GPU that the process saw needs one of its own here, of the same model. */
static int move(const struct request *request) {
    struct gpu here[MOST], moved[MOST];
    int count = read_gpus(here), olds = 0, news = 0;
    if (!request->count) {
        for (int i = 0; i < count; i++)
            if (!strcmp(here[i].uuid, seen[current].uuid)) return OK;
        return INVALID_VALUE;
    }
    for (const struct pair *pair = request->pairs; pair < request->pairs + request->count; pair++) {
        int old = find(seen, seen_count, pair->old), new = find(here, count, pair->new);
        if (old < 0 || new < 0 || news >> new & 1 || strcmp(seen[old].model, here[new].model)) return INVALID_VALUE;
        olds |= 1 << old, news |= 1 << new, moved[old] = here[new];
    }
    if (olds != (1 << seen_count) - 1) return INVALID_VALUE;
    if (access(path("ignore-moves"), F_OK)) memcpy(seen, moved, sizeof seen);
    return OK;
}

static int act(const struct request *request) {
    static const int from[] = {[LOCK] = RUNNING, [CHECKPOINT] = LOCKED, [RESTORE] = CHECKPOINTED, [UNLOCK] = LOCKED};
    if (request->action == STATE) return state;
    if (state != from[request->action]) return ILLEGAL_STATE;
    if (request->action == LOCK) {
        struct timespec limit = {time(NULL) + (request->timeout_ms ?: PATIENCE_MS) / 1000 + 1};
        if (pthread_mutex_timedlock(&work, &limit)) return NOT_READY;
        state = LOCKED;
        pthread_mutex_unlock(&work);
    } else if (request->action == CHECKPOINT) {
        memcpy(staged = malloc(size), memory, size);
        munmap(memory, size);
        unlink(path("memory-%d", getpid()));
        unlink(path("holds-%d", getpid()));
        state = CHECKPOINTED;
    } else if (request->action == RESTORE) {
        if (move(request)) return INVALID_VALUE;
        allocate();
        memcpy(memory, staged, size);
        free(staged);
        state = LOCKED;
    } else {
        pthread_mutex_lock(&work);
        state = RUNNING;
        pthread_cond_broadcast(&unlocked);
        pthread_mutex_unlock(&work);
    }
    return OK;
}

static void *serve(void *unused) {
    for (struct request request;; usleep(2000))
        if (load(path("request-%d", getpid()), &request, sizeof request)) {
            unlink(path("request-%d", getpid()));
            int result = act(&request);
            store(path("answer-%d", getpid()), &result, sizeof result);
        }
}

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuCtxSetCurrent(void *context) { return OK; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    pthread_t thread;
    seen_count = read_gpus(seen), current = device, *context = seen;
    pthread_create(&thread, NULL, serve, NULL);
    return pthread_setname_np(thread, "cuda-restore");
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    const char *text = seen[device].uuid + 3;
    for (int i = 0; i < 16; i++, text += 2) sscanf(text += *text == '-', "%2hhx", uuid + i);
    return OK;
}

int cuMemAlloc(unsigned long long *address, size_t bytes) { return size = bytes, allocate(), *address = 1, OK; }

/* Like any CUDA call, it waits while the process is locked. */
static int copy(void *host, size_t bytes, int to_device) {
    pthread_mutex_lock(&work);
    while (state != RUNNING) pthread_cond_wait(&unlocked, &work);
    if (!rename(path("stall"), path("stalled")))
        while (!access(path("stalled"), F_OK)) usleep(2000);
    memcpy(to_device ? memory : host, to_device ? host : memory, bytes);
    return pthread_mutex_unlock(&work);
}

int cuMemcpyHtoD(unsigned long long address, void *host, size_t bytes) { return copy(host, bytes, 1); }
int cuMemcpyDtoH(void *host, unsigned long long address, size_t bytes) { return copy(host, bytes, 0); }

/* In the process that checkpoints it. */

static int failure(const char *call, int pid) {
    char text[16] = "";
    if (initialised_by && initialised_by != getpid()) return NOT_INITIALIZED; /* Forked after cuInit. */
    load(path("fail-%s", call), text, 15) || load(path("fail-%s-%d", call, pid), text, 15);
    return atoi(text);
}

static int ask(int pid, struct request *request) {
    int result;
    unlink(path("answer-%d", pid));
    store(path("request-%d", pid), request, sizeof *request);
    for (int waited = 0; waited < PATIENCE_MS && !kill(pid, 0); waited++, usleep(1000))
        if (load(path("answer-%d", pid), &result, sizeof result)) return result;
    return NOT_READY;
}

static int change(const char *call, int pid, struct request request, const char *reserved, size_t length) {
    FILE *calls = fopen(path("calls"), "a");
    fprintf(calls, "%s %d\n", call, pid);
    fclose(calls);
    while (length--)
        if (reserved[length]) return INVALID_VALUE;
    return failure(call, pid) ?: ask(pid, &request);
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return NO_DEVICE;
    return failure("Init", 0) ?: (initialised_by = getpid(), OK);
}

int cuCheckpointProcessGetRestoreThreadId(int pid, int *thread) {
    char pattern[64];
    glob_t names;
    *thread = 0;
    sprintf(pattern, "/proc/%d/task/*/comm", pid);
    if (!glob(pattern, 0, NULL, &names))
        for (char **name = names.gl_pathv, text[13] = ""; *name; name++)
            if (load(*name, text, 12) == 12 && !strcmp(text, "cuda-restore")) sscanf(*name, "/proc/%*d/task/%d", thread);
    globfree(&names);
    return failure("GetRestoreThreadId", pid) ?: *thread ? OK : NOT_INITIALIZED;
}

int cuCheckpointProcessGetState(int pid, int *found) {
    *found = ask(pid, &(struct request){STATE});
    return *found == NOT_READY ? NOT_INITIALIZED : OK;
}

int cuCheckpointProcessLock(int pid, struct lock_args *given) {
    struct lock_args args = given ? *given : (struct lock_args){0};
    return change("Lock", pid, (struct request){LOCK, args.timeout_ms}, args.reserved, sizeof args.reserved);
}

int cuCheckpointProcessCheckpoint(int pid, char *args) {
    return change("Checkpoint", pid, (struct request){CHECKPOINT}, args, args ? 64 : 0);
}

int cuCheckpointProcessRestore(int pid, struct restore_args *given) {
    struct restore_args args = given ? *given : (struct restore_args){0};
    struct request request = {RESTORE, 0, args.count};
    if (!initialised_by) return NOT_INITIALIZED; /* Persistence mode is off. */
    memcpy(request.pairs, args.pairs, args.count * sizeof *args.pairs);
    return change("Restore", pid, request, args.reserved, sizeof args.reserved);
}

int cuCheckpointProcessUnlock(int pid, char *args) {
    return change("Unlock", pid, (struct request){UNLOCK}, args, args ? 64 : 0);
}

/* The bindings find every function through this. It is that of driver 570, whose CUDA version is 12.8. */
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = version <= 12080 ? dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name) : NULL;
    return version <= 12080 ? OK : INVALID_VALUE;
}

/* NVML. A handle is an index, plus one. */

struct nvml_memory { unsigned long long total, free, used; };
struct nvml_process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
enum { NVML_INSUFFICIENT_SIZE = 7, NVML_DRIVER_NOT_LOADED = 9, NVML_GPU_IS_LOST = 15 };

static struct gpu card(long handle) {
    struct gpu gpus[MOST];
    read_gpus(gpus);
    return gpus[handle - 1];
}

static unsigned holders(long handle, struct nvml_process *found) {
    unsigned count = 0;
    glob_t names;
    if (!glob(path("holds-*"), 0, NULL, &names))
        for (char **name = names.gl_pathv; *name; name++) {
            char line[80] = "";
            int pid = atoi(strrchr(*name, '-') + 1);
            if (load(*name, line, 79) && !strncmp(line, card(handle).uuid, 40) && !kill(pid, 0))
                found[count++] = (struct nvml_process){pid, atoll(line + 41)};
        }
    globfree(&names);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return access(path("version"), F_OK) ? NVML_DRIVER_NOT_LOADED : OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { return load(path("version"), text, room - 1), OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = read_gpus((struct gpu[MOST]){0}), OK; }
int nvmlDeviceGetUUID(long handle, char *text, unsigned room) { return strcpy(text, card(handle).uuid), OK; }
int nvmlDeviceGetName(long handle, char *text, unsigned room) { return strcpy(text, card(handle).model), OK; }
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *next) { return *now = *next = card(handle).mig, OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    return card(*handle = index + 1).mib ? OK : NVML_GPU_IS_LOST;
}

int nvmlDeviceGetMemoryInfo(long handle, struct nvml_memory *result) {
    struct nvml_process found[MOST];
    *result = (struct nvml_memory){card(handle).mib << 20};
    for (unsigned count = holders(handle, found); count--;) result->used += found[count].bytes;
    return result->free = result->total - result->used, OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct nvml_process *result) {
    struct nvml_process found[MOST];
    unsigned room = *count;
    *count = access(path("other-pid-namespace"), F_OK) ? holders(handle, found) : 0;
    if (*count > room) return NVML_INSUFFICIENT_SIZE;
    return memcpy(result, found, *count * sizeof *found), OK;
}
