// Opens what HAMi-core opens, in the same way, and prints what it was told. It limits nothing.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

extern char **environ;

static void report(void) {
    umask(0);
    int cache = open(getenv("CUDA_DEVICE_MEMORY_SHARED_CACHE"), O_RDWR | O_CREAT, 0666);
    int lock = open("/tmp/vgpulock/lock", O_RDWR | O_CREAT, 0666);
    // A byte for each process, which shows who shares a cache.
    if (cache < 0 || lock < 0 || flock(lock, LOCK_EX) || lseek(cache, 0, SEEK_END) < 0 || write(cache, "", 1) != 1) {
        perror("stand-in");
        exit(1);
    }
    printf("library=%s\nprocesses=%ld\n", VERSION, (long)lseek(cache, 0, SEEK_END));
    for (char **variable = environ; *variable; variable++)
        if (!strncmp(*variable, "CUDA_", 5) || !strncmp(*variable, "GPU", 3) || !strncmp(*variable, "NVIDIA_", 7))
            puts(*variable);
}

__attribute__((constructor)) static void on_load(int count, char **arguments) {
    if (!strcmp(arguments[0], "job"))
        report();
}
