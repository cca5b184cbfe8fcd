// Maps blocks between gaps of unmapped addresses, unmaps them, and keeps the table that says which tensor was where.
#include "guard.h"

#define LEAST_GAP (64 * MIB)
#define MOST_GAP (65536 * MIB)   // a 32-bit offset that wraps misses by up to 2^32 elements of 16 bytes
#define MOST_RETIRED 8192        // unmapped blocks whose addresses are kept from reuse ...
#define MOST_RETIRED_BYTES ((u64)16 << 40)  // ... within an eighth of the address space
#define NOT_ENTERED -1
#define HISTORY_ROWS 4096        // the host runs at most about 1,000 launches ahead of the device
#define TABLE_ROWS (HISTORY_ROWS + 131072)

Device devices[DEVICES];
static Summary unmapped_summary;
Summary *summary = &unmapped_summary;
static Block *retired, **retired_end = &retired;
static u64 retired_count, retired_bytes, serial, rows_used = HISTORY_ROWS, history_next, vacant_count;
static Row *table, *vacant[TABLE_ROWS];

void start_table(void) {
    Summary *mapped = map_own_file(folder, "table", sizeof(Summary) + TABLE_ROWS * sizeof(Row));
    if (mapped) summary = mapped, table = (Row *)(mapped + 1);
}

void give_row(Block *block) {
    block->row = vacant_count ? vacant[--vacant_count] : table && rows_used < TABLE_ROWS ? &table[rows_used++] : NULL;
    if (!block->row) block->row = &block->own_row;
}

void discard(Block *block) {
    *block->row = (Row){0};
    if (block->row != &block->own_row) vacant[vacant_count++] = block->row;
    if (block->event) cuEventDestroy_v2(block->event);
    free(block);
}

// The block's last tensor goes to the history, since a kernel that is still queued may have been given it.
void note_tensor(Block *block, u64 address, u64 size, u32 site) {
    if (table && block->row->state) table[history_next++ % HISTORY_ROWS] = *block->row;
    *block->row = (Row){address, size, block->base, ++serial, site, LIVE};
}

void count(int device, int which, int64_t change) {
    Counter *counter = &devices[device].counters[which];
    counter->current += change;
    if (change > 0) counter->allocated += change; else counter->freed -= change;
    if (counter->current > counter->peak) counter->peak = counter->current;
}

static int let_access(Block *block, int device) {
    int reachable = device == block->device;
    if (!reachable && (cuDeviceCanAccessPeer(&reachable, device, block->device) || !reachable)) return 0;
    return cuMemSetAccess(block->base, block->span, &(MemoryAccess){ON_DEVICE, device, READ_WRITE}, 1);
}

static void let_in(Block *block, int device) {
    if (!block->slab) let_access(block, device);
}

// Peer access does not extend to memory that is mapped by hand, so each device in use is let in to every block.
int use_device(int device) {
    if (devices[device].context) return 0;
    int error = cuDevicePrimaryCtxRetain(&devices[device].context, device);
    if (error) return devices[device].context = NULL, error;
    for_each_block(let_in, device);
    for_each_slab(let_in, device);
    return 0;
}

static void forget_event(Block *block, int device) {
    if (block->device == device) block->event = NULL, block->watch = UNWATCHED;
}

// cudaDeviceReset leaves the context's handle and our mappings, and destroys our stream and events.
int enter_device(int index) {
    Device *device = &devices[index];
    int mode = RELAXED_CAPTURE;
    u64 id = 0;
    if (cuCtxPushCurrent_v2(device->context)) return NOT_ENTERED;
    cuThreadExchangeStreamCaptureMode(&mode);
    if (cuCtxGetId && cuCtxGetId(device->context, &id)) id = 0;
    if (id != device->context_id) {
        device->context_id = id, device->own_stream = NULL;
        for_each_block(forget_event, index);
    }
    return mode;
}

void leave_device(int mode) {
    void *context;
    if (mode == NOT_ENTERED) return;
    cuThreadExchangeStreamCaptureMode(&mode);
    cuCtxPopCurrent_v2(&context);
}

static int over_fraction(int device, u64 span) {
    size_t unused, total;
    return devices[device].fraction && !cuMemGetInfo_v2(&unused, &total) &&
           devices[device].counters[MAPPED_BYTES].current + span > devices[device].fraction * total;
}

int map_block(Block **result, u64 span, int device) {
    Block *block = over_fraction(device, span) ? NULL : calloc(1, sizeof *block);
    if (!block) return NO_MEMORY;
    u64 gap = span >= MOST_GAP / 32 ? MOST_GAP : span * 32 > LEAST_GAP ? span * 32 : LEAST_GAP, memory, range = 0;
    int error = cuMemCreate(&memory, span, &(MemoryKind){PINNED, 0, ON_DEVICE, device, NULL, {0}}, 0);
    if (error) return free(block), error;
    error = cuMemAddressReserve(&range, span + 2 * gap, PAGE, 0, 0);
    *block = (Block){.base = range + gap, .span = span, .gap = gap, .device = device};
    int mapped = !error && !(error = cuMemMap(block->base, span, 0, memory, 0));
    cuMemRelease(memory);  // the mapping keeps it alive
    if (mapped) error = let_access(block, device);
    if (error) {
        if (mapped) cuMemUnmap(block->base, span);
        if (range) cuMemAddressFree(range, span + 2 * gap);
        return free(block), error;
    }
    for (int peer = 0; peer < DEVICES; peer++)
        if (peer != device && devices[peer].context) let_access(block, peer);
    give_row(block);
    count(device, MAPPINGS, 1);
    count(device, MAPPED_BYTES, span);
    *result = block;
    return 0;
}

// By a page, at its end. Its tensor stays where it is.
int grow_block(Block *block) {
    u64 memory;
    Block page = {.base = block->base + block->span, .span = PAGE, .device = block->device};
    int error = cuMemCreate(&memory, PAGE, &(MemoryKind){PINNED, 0, ON_DEVICE, page.device, NULL, {0}}, 0);
    if (error) return error;
    error = cuMemMap(page.base, PAGE, 0, memory, 0);
    cuMemRelease(memory);
    if (error) return error;
    for (int peer = 0; peer < DEVICES; peer++)
        if (devices[peer].context) let_access(&page, peer);
    block->span += PAGE, block->grown += PAGE;
    count(block->device, MAPPED_BYTES, PAGE);
    return 0;
}

static u64 reserved_size(const Block *block) { return block->span - block->grown + 2 * block->gap; }

void retire(Block *block) {
    cuMemUnmap(block->base, block->span - block->grown);
    for (u64 page = block->span - block->grown; page < block->span; page += PAGE) cuMemUnmap(block->base + page, PAGE);
    if (block->event) cuEventDestroy_v2(block->event), block->event = NULL;
    if (block->row->state) block->row->state = UNMAPPED;
    count(block->device, MAPPINGS, -1);
    count(block->device, MAPPED_BYTES, -(int64_t)block->span);
    block->next = NULL;
    *retired_end = block;
    retired_end = &block->next;
    retired_count++;
    retired_bytes += reserved_size(block);
    while (retired != block && (retired_count > MOST_RETIRED || retired_bytes > MOST_RETIRED_BYTES)) {
        Block *oldest = pop(&retired);
        retired_count--;
        retired_bytes -= reserved_size(oldest);
        cuMemAddressFree(oldest->base - oldest->gap, reserved_size(oldest));
        discard(oldest);
    }
}
