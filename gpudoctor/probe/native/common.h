// What the guard allocator and the recorder share. Neither needs a header of CUDA, torch or Python.
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef uint64_t u64;
typedef uint32_t u32;

#define EXPORT __attribute__((visibility("default")))
#define MIB ((u64)1 << 20)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define ROUND_UP(n, to) (((n) + (to) - 1) / (to) * (to))

// The driver's constants and structs, from cuda.h.
#define LEGACY_STREAM ((void *)1)
#define PER_THREAD_STREAM ((void *)2)
enum { NO_MEMORY = 2, NOT_READY = 600, RELAXED_CAPTURE = 2, NO_TIMING = 2, ON_DEVICE = 1, PINNED = 1, READ_WRITE = 3 };
typedef struct { int type, handle_types, location_type, device; void *win32; unsigned char flags[8]; } MemoryKind;
typedef struct { int location_type, device, flags; } MemoryAccess;

static inline u64 mix(u64 key) { return key * 0x9E3779B97F4A7C15u; }

static inline int64_t nanoseconds(clockid_t clock) {
    struct timespec time;
    return clock_gettime(clock, &time) ? 0 : time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline int64_t now_ms(void) { return nanoseconds(CLOCK_MONOTONIC) / 1000000; }

// Opens FOLDER/PID.SUFFIX, creating it for the user alone. With no folder it fails.
static inline int open_own_file(const char *folder, const char *suffix, int flags) {
    char path[4200];
    snprintf(path, sizeof path, "%s/%d.%s", folder ? folder : "/dev/null", (int)getpid(), suffix);
    return open(path, flags | O_CREAT | O_CLOEXEC, 0600);
}

// Maps such a file, so that what is written to it survives a crash. Gives NULL if it cannot.
void *map_own_file(const char *folder, const char *suffix, size_t size);
// Whether a file may grow to this size. Going over the process's limit would raise SIGXFSZ, which ends the program.
int is_allowed_size(u64 size);
// Gives whether the thread started. It has every signal blocked.
int start_thread(pthread_t *thread, void *(*work)(void *));
