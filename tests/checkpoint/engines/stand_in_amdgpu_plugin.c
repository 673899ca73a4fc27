/* A CRIU plugin with the marks of amdgpu_plugin.so in each of its versions, and none of its work.
 *
 * -DPARALLEL=fseek is the first parallel version, and -DPARALLEL=fseeko64 the later one.
 * It notes its hooks in $STAND_IN_ROOT/calls, and its last one fails if $STAND_IN_ROOT/fail exists.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void print_on_level(unsigned level, const char *format, ...); /* CRIU's. */

static const char *path(const char *name) {
    static char result[512];
    sprintf(result, "%s/%s", getenv("STAND_IN_ROOT"), name);
    return result;
}

int cr_plugin_init(int stage) {
    FILE *calls = fopen(path("calls"), "a");
    fputs(stage ? "restore\n" : "dump\n", calls);
    return fclose(calls);
}

int cr_plugin_resume_devices_late(int pid) {
    if (access(path("fail"), F_OK)) return 0;
    print_on_level(1, "Error (amdgpu_plugin.c:1): amdgpu_plugin: Parallel restore fail\n");
    return -1;
}

#ifdef PARALLEL
int amdgpu_plugin_post_forking(void) { return PARALLEL(stdin, 0, SEEK_SET); }
#endif
