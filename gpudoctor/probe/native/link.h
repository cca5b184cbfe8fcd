// How the recorder and the guard allocator call each other. Either works without the other.
#pragma once
#include "common.h"

// The recorder's `gpudoctor_recorder_link`.
typedef struct {
    void *real_driver;  // for the guard's own copies and events, which are no part of the program's recording
    const u32 *captures;
    u64 (*position)(void);  // how far the recording has come
    u64 (*stack)(void);     // the key of the calling thread's Python stack, or 0
} RecorderLink;

// In place of a stream, for memory that is valid on every stream from the call's return until it is freed.
#define NO_STREAM ((void *)-1)

// The guard's `guard_link`. Each call is about the current context.
typedef struct {
    void (*configure)(int at_start, const char *folder, const char *library_source);
    u64 (*allocate)(u64 size, void *stream);                 // 0 leaves it to the driver, as a size of 0 asks
    int (*release)(u64 address, void *stream, int *result);  // gives whether the memory was the guard's
    void (*before_launch)(u64 pointer, void *stream);
    void (*allow_overrun)(u64 pointer);
    void (*admit_device)(void);
    void (*sharing_refused)(u64 address);
} GuardLink;
