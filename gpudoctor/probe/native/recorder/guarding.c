// Under --guard, hands the program's own allocations to the guard allocator, whatever framework makes them.
#include "recorder.h"

#include <execinfo.h>

#define CALLER_DEPTH 16

HOT_DATA const GuardLink *guard;
static int (*default_pool)(void **, int);

// These pass a call on for someone else.
static const char *const GO_BETWEENS[] = {"libcuda.so", "libcudart", "libucm"};
// These keep the driver's memory. Some share it between processes, and the rest cut it into pieces of their own.
static const char *const LIBRARIES[] = {
    "libnccl",   "libnvshmem",  "libuc",       "libmpi",     "libopen-pal", "libcufile", "libcublas", "libcudnn",
    "libcufft",  "libcurand",   "libcusolver", "libcusparse", "libcutensor", "libcupti",  "libtorch",  "libc10",
};

void load_guard(void) {
    const char *side = getenv("GPUDOCTOR_GUARD"), *path = getenv("GPUDOCTOR_GUARD_LIBRARY");
    const char *local = getenv("GPUDOCTOR_LOCAL_DIR");
    void *library = side && *side && path && local ? dlopen(path, RTLD_NOW) : NULL;
    const GuardLink *link = library ? dlsym(library, "guard_link") : NULL;
    if (!link) return;
    default_pool = dlsym(gpudoctor_recorder_link.real_driver, "cuDeviceGetDefaultMemPool");
    link->configure(!strcmp(side, "start"), local, NULL);
    guard = link;
}

static int starts_with_any(const char *name, const char *const *prefixes, size_t count) {
    while (count--)
        if (!strncmp(name, prefixes[count], strlen(prefixes[count]))) return 1;
    return 0;
}

static int is_called_by_a_library(void) {
    void *frames[CALLER_DEPTH];
    Dl_info place;
    for (int i = 0, count = backtrace(frames, CALLER_DEPTH); i < count && dladdr(frames[i], &place); i++) {
        const char *name = basename(place.dli_fname ?: "");
        if (!starts_with_any(name, GO_BETWEENS, COUNT_OF(GO_BETWEENS)))
            return starts_with_any(name, LIBRARIES, COUNT_OF(LIBRARIES));
    }
    return 0;
}

// Any other pool may be of the host's memory or another device's, or be shared.
static int is_default_pool(void *pool) {
    void *ours;
    int device;
    return default_pool && !driver.cuCtxGetDevice(&device) && !default_pool(&ours, device) && ours == pool;
}

int allocate_guarded(u64 *address, u64 size, void *stream, void *pool) {
    if (!is_recording() || !guard || !address || !size || is_called_by_a_library()) return 0;
    // In a capture, the call becomes a node that allocates at each replay. One handle stands for many threads' streams.
    int is_captured = stream != NO_STREAM && LOAD(&captures) && capturing_graph(stream);
    if (is_captured || stream == PER_THREAD_STREAM || (pool && !is_default_pool(pool))) size = 0;
    return (*address = guard->allocate(size, stream)) != 0;
}

HOOK(cuCtxEnablePeerAccess, void *peer, unsigned flags) {
    if (is_recording() && guard) guard->admit_device();
    return REAL(cuCtxEnablePeerAccess)(peer, flags);
}

#define SHARING_HOOK(name) \
    HOOK(name, void *handle, u64 address) { \
        int result = REAL(name)(handle, address); \
        if (result && guard) guard->sharing_refused(address); \
        return result; \
    }
SHARING_HOOK(cuIpcGetMemHandle)
SHARING_HOOK(cuMemPoolExportPointer)
