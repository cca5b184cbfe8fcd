// What the recorder calls in place of the driver's allocators. Whatever cannot be guarded is left to the driver.
#include "guard.h"

static int serves_arrays;

// CuPy and Numba allocate one array at a time, from Python, and need no more alignment than torch.
EXPORT void guard_serve_arrays(void) { serves_arrays = 1; }

// Or -1 if the current context is not its device's primary one, which is the one that blocks are mapped through.
static int current_device(void) {
    void *context = NULL;
    unsigned flags;
    int device, is_active = 0;
    if (forked || !start() || cuCtxGetCurrent(&context) || cuCtxGetDevice(&device) || device >= DEVICES) return -1;
    if (cuDevicePrimaryCtxGetState(device, &flags, &is_active) || !is_active || use_device(device)) return -1;
    return context == devices[device].context ? device : -1;
}

static u64 allocate_for_driver(u64 size, void *stream) {
    int is_array = serves_arrays && stream == NO_STREAM;
    u32 site = is_array ? python_site() : 0;
    u64 alignment = is_array ? ALIGNMENT : DRIVER_ALIGNMENT;
    Block *block;
    pthread_mutex_lock(&lock);
    int device = current_device();
    int error = !size || device < 0 || allocate(&block, size, alignment, device, stream, site);
    if (!forked) summary->left_out += error;
    u64 address = error ? 0 : block->row->address;
    pthread_mutex_unlock(&lock);
    return address;
}

static int device_of(u64 address) {
    if (!is_started()) return -1;
    pthread_mutex_lock(&lock);
    Block *block = *find_live(address);
    int device = block ? block->device : -1;
    pthread_mutex_unlock(&lock);
    return device;
}

static void unmap_now(Block *block) {
    int mode = enter_device(block->device);
    inspect(block, block->device);
    if (block->slab) block->stream = NO_STREAM, make_spare(block);
    else retire(block);
    leave_device(mode);
}

// cuMemFree waits for the device. During a capture that is forbidden, and the graph may use the memory, so it is kept.
static int release_for_driver(u64 address, void *stream, int *result) {
    void *context = NULL;
    int device = device_of(address);
    if (device < 0) return 0;
    *result = 0;
    if (is_capturing()) return 1;
    int waits = stream == NO_STREAM || stream == PER_THREAD_STREAM || cuCtxGetCurrent(&context) ||
                cuStreamGetCtx(stream, &context) || context != devices[device].context;
    if (waits && !(*result = cuCtxPushCurrent_v2(devices[device].context))) {
        *result = cuCtxSynchronize();
        cuCtxPopCurrent_v2(&context);
    }
    pthread_mutex_lock(&lock);
    Block **at = find_live(address), *block = *at && !*result ? end_tensor(at) : NULL;
    if (block && waits) unmap_now(block);
    else if (block) block->stream = stream, release(block);
    pthread_mutex_unlock(&lock);
    return 1;
}

// A launch never waits for the lock: its holder may be waiting for a kernel that needs this one.
static void before_launch(u64 pointer, void *stream) {
    if (!is_started() || !recorder || pthread_mutex_trylock(&lock)) return;
    expose_if_held(pointer, stream);
    pthread_mutex_unlock(&lock);
}

// This one does, for a moment, since the kernel would otherwise fault.
static void allow_overrun(u64 pointer) {
    struct timespec deadline = {.tv_sec = time(NULL) + 2};
    if (!is_started() || !(pointer >> 32) || pthread_mutex_timedlock(&lock, &deadline)) return;
    Block *block = *find_live(pointer);
    if (block) give_slack(block);
    pthread_mutex_unlock(&lock);
}

static void admit_device(void) {
    pthread_mutex_lock(&lock);
    current_device();
    pthread_mutex_unlock(&lock);
}

static void sharing_refused(u64 address) {
    if (device_of(address) >= 0) __atomic_add_fetch(&summary->sharing_refused, 1, __ATOMIC_RELAXED);
}

EXPORT const GuardLink guard_link = {
    guard_configure, allocate_for_driver, release_for_driver, before_launch,
    allow_overrun,   admit_device,        sharing_refused};
