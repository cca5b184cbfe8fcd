// Hooks for allocations, and the table of those that are live, which is written out after a fault.
#include "recorder.h"

#define ALLOCATION_BUCKETS 16384

typedef struct {
    u64 address, size, stack;
    u64 source;
    char ipc_handle[64];  // zero where there is none
} Allocation;
typedef struct Entry { Allocation allocation; struct Entry *next; } Entry;

static Entry *entries[ALLOCATION_BUCKETS];
static pthread_mutex_t entries_lock = PTHREAD_MUTEX_INITIALIZER;

static Entry **find_entry(u64 address) {
    Entry **at = &entries[(mix(address) >> 40) % ALLOCATION_BUCKETS];
    while (*at && (*at)->allocation.address != address) at = &(*at)->next;
    return at;
}

// Removes the entry at an address, and puts the new one in its place if there is one. Gives the old one's size.
static u64 replace(u64 address, Entry *entry) {
    pthread_mutex_lock(&entries_lock);
    Entry **at = find_entry(address), *old = *at;
    if (old) *at = old->next;
    if (entry) entry->next = *at, *at = entry;
    pthread_mutex_unlock(&entries_lock);
    u64 size = old ? old->allocation.size : 0;
    free(old);
    return size;
}

// The IPC handle is taken now, because a dead context gives none. It costs about 4 µs on an H100.
static int allocated(int result, const u64 *address, u64 size, MemorySource source) {
    Entry *entry = !result && is_recording() ? calloc(1, sizeof *entry) : NULL;
    if (!entry) return after_call(result);
    Call call = begin_operation(ALLOCATE, NULL, *address, source, size);
    Allocation *allocation = &entry->allocation;
    *allocation = (Allocation){
        .address = *address, .size = size, .stack = call.record ? call.record->stack : 0, .source = source};
    if (source == PLAIN_MEMORY && rescue_socket) driver.cuIpcGetMemHandle(allocation->ipc_handle, *address);
    replace(*address, entry);
    return result;
}

// Memory that a dead context is asked to free stays where it is, and so does its entry. The entry goes before the
// call, since another thread may get the same address as soon as it is free, and comes back if the call fails.
static Entry *before_free(u64 address) {
    if (!is_recording()) return NULL;
    pthread_mutex_lock(&entries_lock);
    Entry **at = find_entry(address), *entry = *at;
    if (entry) *at = entry->next;
    pthread_mutex_unlock(&entries_lock);
    return entry;
}

static int freed(Entry *entry, int result) {
    if (entry && result) replace(entry->allocation.address, entry);
    else if (entry)
        begin_operation(FREE, NULL, entry->allocation.address, entry->allocation.source, entry->allocation.size),
            free(entry);
    return after_wait(result);
}

void write_allocations(void) {
    pthread_mutex_lock(&entries_lock);
    int file = open_own_file(folder, "allocations", O_WRONLY | O_TRUNC);
    u64 size = 0;
    for (size_t i = 0; file >= 0 && i < ALLOCATION_BUCKETS; i++)
        for (Entry *each = entries[i]; each && is_allowed_size(size += sizeof(Allocation)); each = each->next)
            if (write(file, &each->allocation, sizeof(Allocation)) < 0) break;
    if (file >= 0) close(file);
    pthread_mutex_unlock(&entries_lock);
}

#define ALLOCATOR(name, source, parameters, arguments) \
    HOOK(name, u64 *address, size_t size UNPACK parameters) { \
        return allocated(REAL(name)(address, size UNPACK arguments), address, size, source); \
    }
ALLOCATOR(cuMemAllocManaged, OTHER_DEVICE_MEMORY, (, unsigned flags), (, flags))
ALLOCATOR(cuMemAllocHost_v2, HOST_MEMORY, (), ())
ALLOCATOR(cuMemHostAlloc, HOST_MEMORY, (, unsigned flags), (, flags))

// `stream` and `pool` are expressions in the parameters.
#define GUARDED_ALLOCATOR(name, default_stream, source, parameters, arguments, stream, pool) \
    HOOK(name, u64 *address, size_t size UNPACK parameters) { \
        if (allocate_guarded(address, size, (stream) ?: default_stream, pool)) return 0; \
        return allocated(REAL(name)(address, size UNPACK arguments), address, size, source); \
    }
GUARDED_ALLOCATOR(cuMemAlloc_v2, NO_STREAM, PLAIN_MEMORY, (), (), NULL, NULL)
TWINS(GUARDED_ALLOCATOR, cuMemAllocAsync, _ptsz, OTHER_DEVICE_MEMORY, (, void *stream), (, stream), stream, NULL)
TWINS(GUARDED_ALLOCATOR, cuMemAllocFromPoolAsync, _ptsz, OTHER_DEVICE_MEMORY, (, void *pool, void *stream),
      (, pool, stream), stream, pool)

HOOK(cuMemAllocPitch_v2, u64 *address, size_t *pitch, size_t width, size_t height, unsigned element) {
    int result = REAL(cuMemAllocPitch_v2)(address, pitch, width, height, element);
    return allocated(result, address, result ? 0 : *pitch * height, PLAIN_MEMORY);
}

HOOK(cuMemHostRegister_v2, u64 address, size_t size, unsigned flags) {
    return allocated(REAL(cuMemHostRegister_v2)(address, size, flags), &address, size, HOST_MEMORY);
}

// Only memory that was made shareable can be read from outside. Where the driver refuses that, the program gets
// what it asked for.
HOOK(cuMemCreate, u64 *handle, size_t size, const MemoryKind *kind, u64 flags) {
    if (kind && !kind->handle_types && kind->location_type == ON_DEVICE && is_recording() && rescue_socket) {
        MemoryKind shareable = *kind;
        shareable.handle_types = SHARED_BY_DESCRIPTOR;
        if (!REAL(cuMemCreate)(handle, size, &shareable, flags)) return 0;
    }
    return after_call(REAL(cuMemCreate)(handle, size, kind, flags));
}

HOOK(cuMemMap, u64 address, size_t size, size_t offset, u64 handle, u64 flags) {
    return allocated(REAL(cuMemMap)(address, size, offset, handle, flags), &address, size, MAPPED_MEMORY);
}

#define DEALLOCATOR(name, default_stream, parameters, arguments, stream) \
    HOOK(name, u64 address UNPACK parameters) { \
        int result; \
        if (guard && guard->release(address, (stream) ?: default_stream, &result)) return result; \
        Entry *entry = before_free(address); \
        return freed(entry, REAL(name)(address UNPACK arguments)); \
    }
DEALLOCATOR(cuMemFree_v2, NO_STREAM, (), (), NULL)
TWINS(DEALLOCATOR, cuMemFreeAsync, _ptsz, (, void *stream), (, stream), stream)
DEALLOCATOR(cuMemFreeHost, NO_STREAM, (), (), NULL)
DEALLOCATOR(cuMemHostUnregister, NO_STREAM, (), (), NULL)

// One call may unmap several mappings that lie side by side.
HOOK(cuMemUnmap, u64 address, size_t size) {
    int result = REAL(cuMemUnmap)(address, size);
    if (result || !is_recording()) return after_call(result);
    begin_operation(FREE, NULL, address, MAPPED_MEMORY, size);
    for (u64 at = address, step; at < address + size && (step = replace(at, NULL));) at += step;
    return result;
}

// A kernel can keep its tensor map anywhere, so only its encoding shows that TMA may write memory. Every parameter is a
// pointer or an integer, and is passed on as a whole word.
#define TENSOR_MAP_HOOK(name, parameters, arguments) \
    HOOK(name, u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j, u64 k, u64 l UNPACK parameters) { \
        if (LOAD(&header)) STORE(&header->has_tensor_maps, 1); \
        return REAL(name)(a, b, c, d, e, f, g, h, i, j, k, l UNPACK arguments); \
    }
TENSOR_MAP_HOOK(cuTensorMapEncodeTiled, (), ())
TENSOR_MAP_HOOK(cuTensorMapEncodeIm2col, (, u64 m, u64 n, u64 o), (, m, n, o))
TENSOR_MAP_HOOK(cuTensorMapEncodeIm2colWide, (, u64 m, u64 n, u64 o, u64 p), (, m, n, o, p))
