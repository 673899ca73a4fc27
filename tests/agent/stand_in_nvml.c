/* As much of libnvidia-ml.so.1 as the real pynvml needs to describe one T4. Built with -DVERSION="...".
 *
 * The file that $STAND_IN_MODULE names plays the kernel module. It holds the module's version, or "hang".
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, LIB_RM_VERSION_MISMATCH = 18 };

struct pci {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

static int ask_module(void) {
    char version[32] = "";
    FILE *module = fopen(getenv("STAND_IN_MODULE"), "r");
    if (!module) return DRIVER_NOT_LOADED;
    fscanf(module, "%31s", version);
    fclose(module);
    if (!strcmp(version, "hang")) {
        unlink(getenv("STAND_IN_MODULE")); /* Tells the test that the call has begun. */
        for (;;) pause();
    }
    return strcmp(version, VERSION) ? LIB_RM_VERSION_MISMATCH : SUCCESS;
}

static int say(char *buffer, unsigned size, const char *text) {
    snprintf(buffer, size, "%s", text);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) { return ask_module(); }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *buffer, unsigned size) { return say(buffer, size, VERSION); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return ask_module(); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = (void *)1; return SUCCESS; }
int nvmlDeviceGetName(void *gpu, char *buffer, unsigned size) { return say(buffer, size, "Tesla T4"); }
int nvmlDeviceGetMigMode(void *gpu, unsigned *current, unsigned *pending) { return NOT_SUPPORTED; }
int nvmlDeviceGetMemoryInfo(void *gpu, unsigned long long *total) { *total = 15360ULL << 20; return SUCCESS; }

int nvmlDeviceGetUUID(void *gpu, char *buffer, unsigned size) {
    return say(buffer, size, "GPU-00000000-0000-0000-0000-00000000c0de");
}

int nvmlDeviceGetPciInfo_v3(void *gpu, struct pci *pci) {
    pci->device_id = 0x1EB810DE;
    return say(pci->bus_id, sizeof pci->bus_id, "00000000:1A:00.0");
}
