// A CUDA allocator that puts every tensor against unmapped address space, so that a stray access faults.
//
// Each tensor gets whole pages of its own, and touches the guard either at its end or at its start. Freed blocks are
// reused by torch's rules (on the same stream, after recorded streams, inside a graph's pool) until the cache is
// emptied; they are then unmapped and their addresses stay reserved, so that a use after free faults as well. What
// pages cannot guard has a pattern, which is read back later. torch calls it directly, and the recorder for all else.
#pragma once
#include "../link.h"

#define PAGE (2 * MIB)
#define SMALL (PAGE / 4)  // a tensor up to this size wastes most of a page, and may have to do without one
#define ALIGNMENT 16      // cuDNN, cuBLAS and vector loads need it
#define DRIVER_ALIGNMENT 256  // cudaMalloc promises it, and C++ programs and XLA rely on that
#define SLACK 64          // a kernel that is known to overrun writes up to the next multiple of this
#define PATTERN 0xA5      // as a float it is close to zero, so reading it harms no result
#define DEVICES 64
#define BUCKETS 16384

#define DRIVER_CALLS(CALL) \
    CALL(cuMemAddressReserve, u64 *, size_t, size_t, u64, u64) CALL(cuMemAddressFree, u64, size_t) \
    CALL(cuMemCreate, u64 *, size_t, const MemoryKind *, u64) CALL(cuMemRelease, u64) \
    CALL(cuMemMap, u64, size_t, size_t, u64, u64) CALL(cuMemUnmap, u64, size_t) \
    CALL(cuMemSetAccess, u64, size_t, const MemoryAccess *, size_t) CALL(cuMemGetInfo_v2, size_t *, size_t *) \
    CALL(cuDevicePrimaryCtxRetain, void **, int) CALL(cuDeviceCanAccessPeer, int *, int, int) \
    CALL(cuDevicePrimaryCtxGetState, int, unsigned *, int *) CALL(cuCtxGetDevice, int *) \
    CALL(cuCtxGetCurrent, void **) CALL(cuCtxSetCurrent, void *) CALL(cuCtxSynchronize, void) \
    CALL(cuCtxPushCurrent_v2, void *) CALL(cuCtxPopCurrent_v2, void **) CALL(cuStreamGetCtx, void *, void **) \
    CALL(cuStreamIsCapturing, void *, int *) CALL(cuThreadExchangeStreamCaptureMode, int *) \
    CALL(cuGetErrorString, int, const char **)
// These go round the recorder.
#define UNRECORDED_CALLS(CALL) \
    CALL(cuEventCreate, void **, unsigned) CALL(cuEventRecord, void *, void *) CALL(cuEventQuery, void *) \
    CALL(cuEventDestroy_v2, void *) CALL(cuStreamCreate, void **, unsigned) CALL(cuStreamSynchronize, void *) \
    CALL(cuMemsetD8Async, u64, uint8_t, size_t, void *) CALL(cuMemsetD16Async, u64, uint16_t, size_t, void *) \
    CALL(cuMemcpyDtoHAsync_v2, void *, u64, size_t, void *) CALL(cuMemcpyHtoDAsync_v2, u64, void *, size_t, void *)
#define DECLARE(name, ...) extern int (*name)(__VA_ARGS__);
DRIVER_CALLS(DECLARE)
UNRECORDED_CALLS(DECLARE)

// The file PID.table is a Summary and then Rows, as evidence/allocations.py reads them.
enum { LIVE = 1, FREED, UNMAPPED };
enum { AFTER_END = 1, BEFORE_START, AFTER_FREE };
typedef struct { u64 address, size, base, serial; u32 site, state; } Row;
typedef struct { u64 tensor, size, first, end, since, until; u32 site, kind, is_inferred, unused; } StrayWrite;
typedef struct {
    u64 paged, in_slabs, left_out;  // allocations
    u32 filled_the_device, mapping_refused, sharing_refused;  // how often guard pages themselves failed a call
    u32 stray_count;
    StrayWrite strays[8];
} Summary;

enum { ALLOCATIONS, ALLOCATED_BYTES, REQUESTED_BYTES, MAPPINGS, MAPPED_BYTES, NEEDED_BYTES, COUNTERS };  // see guard.py
typedef struct { u64 current, peak, allocated, freed; } Counter;
typedef struct { u64 first, second; } PoolId;
typedef struct Pool { PoolId id; int device, graphs, capturing; struct Pool *next; } Pool;
typedef struct Use { void *stream, *event; struct Use *next; } Use;
typedef struct Slab Slab;
typedef enum { UNWATCHED, WATCHED, HELD, POISONED } Watch;
typedef struct Block {
    u64 base, span, gap;  // a slot of a slab has no gap
    u64 grown;            // the part of its span that was taken from the gap after it
    Slab *slab;
    int device;
    void *stream;
    Pool *pool;
    Use *uses;           // other streams that must pass the point of the free before the block is reused
    Row *row, own_row;   // own_row serves when the table is full or absent
    u32 kind;            // shared by the small tensors that one line makes in one size
    Watch watch;
    void *event;         // after the last pattern or poison that was queued
    u64 since, until;    // the recording's positions at the allocation and, if it is held, at the free
    u64 freed_at;        // the Python stack then
    struct Block *next;  // in exactly one list: live, held, waiting, spare or retired
} Block;
typedef struct {
    void *context, *own_stream;
    u64 context_id;
    double fraction;
    Counter counters[COUNTERS];
} Device;

static inline size_t bucket(u64 key) { return (mix(key) >> 40) % BUCKETS; }
static inline void push(Block **list, Block *block) { block->next = *list; *list = block; }
static inline Block *pop(Block **list) { Block *block = *list; *list = block->next; return block; }

// ---- start.c ----

extern pthread_mutex_t lock;  // the caller of any function below holds it, unless that says otherwise
extern int at_start, forked, poisons_fresh_memory;
extern const char *folder;
extern const RecorderLink *recorder;  // NULL in a program that is not recorded
extern int (*cuCtxGetId)(void *, u64 *);  // NULL before CUDA 12
int start(void);  // gives whether the driver has every call that guard pages need
int is_started(void);
EXPORT void guard_configure(int side_is_start, const char *own_folder, const char *library_source);

// ---- mappings.c ----

extern Device devices[DEVICES];
extern Summary *summary;
void start_table(void);
int use_device(int device);
int enter_device(int device);  // makes its context current, outside any capture's rules, and gives what leaving needs
void leave_device(int mode);
int map_block(Block **result, u64 span, int device);
int grow_block(Block *block);
void give_row(Block *block);
void discard(Block *block);
void retire(Block *block);
void note_tensor(Block *block, u64 address, u64 size, u32 site);
void count(int device, int which, int64_t change);

// ---- cache.c ----

extern Pool *pools;
extern int captures;  // torch's
int is_capturing(void);
int allocate(Block **result, u64 size, u64 alignment, int device, void *stream, u32 site);
Block **find_live(u64 address);
Block *end_tensor(Block **at);  // takes it out of the live ones
void release(Block *block);
void make_spare(Block *block);
void unmap_spares(int device);
void give_slack(Block *block);
int has_slack(u32 site);
void for_each_block(void (*visit)(Block *, int), int argument);

// ---- slabs.c ----

int deserves_a_page(int device, u32 kind);
void count_small_page(const Block *block, int change);
u64 slot_span(u64 size);
int carve_slot(Block **result, u64 span, int device);
void count_slot(Block *slot, int change);
int is_in_empty_slab(const Block *slot);
void retire_empty_slabs(int device);
void for_each_slab(void (*visit)(Block *, int), int argument);
void inspect_slabs(int device, int in_use_too);

// ---- patterns.c. All but `hold` and `expose_if_held` need the device entered ----

extern Block *held;
int hold(Block *block);  // gives whether it did
int read_device(void *to, u64 from, u64 size, int device);
int write_device(u64 to, void *from, u64 size, int device);
void report_stray(const Block *block, u32 kind, u64 first, u64 end, int is_inferred);
void watch(Block *block);
void review_held(int device, void *stream);
void release_held(int device);
void inspect(Block *block, int device);
void expose_if_held(u64 pointer, void *stream);

// ---- sites.c and torch_errors.c, which need no lock ----

void start_sites(const char *library_source);
u32 python_site(void);
void throw_error(const char *message, int out_of_memory);
