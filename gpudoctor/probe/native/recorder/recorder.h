// The flight recorder: a libcuda.so.1 that passes every call on to the real driver, and keeps a record of some.
//
// docs/recorder.md describes the files that it writes, and evidence/recorder reads them. Nothing here may change what
// a call does or gives: where recording fails, the call is passed on unrecorded.
#pragma once
#include "../link.h"

#pragma GCC visibility push(hidden)  // so that these are reached directly, and not through the GOT

#define RING_BYTES (8 * MIB)
#define RECORD_ALIGNMENT 64
#define MOST_ARGUMENT_BYTES 32768  // CUDA's own limit is 32,764
#define REPLAY_MARKS 4096          // the driver queues far fewer graph launches than this
#define MOST_CONTEXTS 256
#define KEPT_FRAMES 255
#define FRAMES_AHEAD 16

typedef enum { LAUNCH = 1, COPY, MEMSET, ALLOCATE, FREE, EVENT, STREAM_WAIT, SYNCHRONIZE, REPLAY, CALLBACK } Kind;
// A record's flags.
enum { REFUSED = 1, COOPERATIVE = 2, ON_ONE_DEVICE = 4, IN_BACKWARD = 8, CAPTURED = 16, VIA_HOST = 32 };
enum { SHARED_BY_DESCRIPTOR = 1 };
typedef enum { PLAIN_MEMORY = 1, MAPPED_MEMORY, OTHER_DEVICE_MEMORY, HOST_MEMORY } MemorySource;

typedef struct {
    u64 position;  // in the ring, counted over all laps. It is written last, and tells a whole record from a stale one
    u32 length;
    uint8_t kind, flags;
    uint16_t context;
    u32 thread;
    u32 grid_ids;   // how many the driver gave out during the call: more than one if other threads launched meanwhile
    u64 last_grid;  // the last id given out before the call
    u64 stack;
    u64 stream;
    u64 owner;     // the address of the innermost nn.Module, or in backward the name of the autograd node
    u64 sequence;  // autograd's sequence number: the next one, or in backward the node's
    union {
        struct { u64 name; u32 grid[3], block[3], shared; uint8_t cluster[4]; } launch;  // its arguments follow
        struct { u64 target, source, size; } operation;
    };
} Record;

typedef struct {
    char magic[8];
    u64 ring_bytes, head;
    u32 error, error_context;  // the first error that ends a context. Nothing is recorded after it
    u32 stacks_lost, grid_ids_in_doubt;
    u32 has_snapshot;  // the marks and the allocations are kept as they were at the dump or the error
    u32 has_tensor_maps, unused[4];
    u32 replay_marks[REPLAY_MARKS];
    char devices[MOST_CONTEXTS][16];  // the UUID of each context's
} Header;

typedef struct {
    u32 id, depth;
    int is_main, runs_backward;
    const char *frames[KEPT_FRAMES + FRAMES_AHEAD];  // of its last Python stack. Past `depth` they may be freed
} Thread;

// A call that is being recorded, from before it is passed on until it has returned.
typedef struct Context Context;
typedef struct { Record *record; u64 position; Context *context; void *graph; int calibrates; } Call;

// What every launch uses is kept together. A framework evicts it from the caches between two launches, so its cost
// goes by the lines and pages that it touches, and by the jumps that it takes, which the processor has forgotten too.
// So the files are compiled as one unit, and the usual way through a STRAIGHT function has no calls and few jumps.
#define HOT __attribute__((hot))
#define STRAIGHT __attribute__((hot, flatten, noinline))
#define USUALLY(condition) __builtin_expect(!!(condition), 1)
#define SELDOM(condition) __builtin_expect(!!(condition), 0)
#define HOT_DATA __attribute__((section("hot_data")))
#define COLD __attribute__((noinline, cold))
#define NOT_INLINED __attribute__((noinline))
#define LOAD(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)

// ---- driver.c: finding the real driver, and standing in for it ----

typedef struct Hook { const char *name; void *ours, **real; struct Hook *next; } Hook;
void add_hook(Hook *hook);

// Defines the function that takes the place of the driver's. In its body, REAL(name) is the driver's own.
#define HOOK(name, ...) HOOK_WITH(, , name, __VA_ARGS__)
#define HOT_HOOK(name, ...) HOOK_WITH(HOT, HOT_DATA, name, __VA_ARGS__)
#define HOOK_WITH(of_code, of_data, name, ...) \
    of_data static int (*real_##name)(__VA_ARGS__); \
    of_code static int hook_##name(__VA_ARGS__); \
    __attribute__((constructor(101))) static void add_##name(void) { \
        static Hook hook = {#name, hook_##name, (void **)&real_##name, NULL}; \
        add_hook(&hook); \
    } \
    static int hook_##name(__VA_ARGS__)
#define REAL(name) real_##name
#define UNPACK(...) __VA_ARGS__
// Many calls have a twin in which stream 0 is the thread's own. DEFINE gets the name, and what stream 0 means.
#define TWINS(DEFINE, name, suffix, ...) \
    DEFINE(name, LEGACY_STREAM, ##__VA_ARGS__) DEFINE(name##suffix, PER_THREAD_STREAM, ##__VA_ARGS__)

// The calls that the recorder makes itself. It records nothing on a driver that lacks one: they came with CUDA 12.4.
#define OWN_CALLS(CALL) \
    CALL(cuCtxGetId, void *, u64 *) CALL(cuCtxGetCurrent, void **) CALL(cuCtxSetCurrent, void *) \
    CALL(cuCtxGetDevice, int *) CALL(cuDeviceGetUuid_v2, char *, int) \
    CALL(cuCtxSynchronize, void) CALL(cuStreamQuery, void *) \
    CALL(cuFuncGetName, const char **, void *) CALL(cuKernelGetName, const char **, void *) \
    CALL(cuFuncGetParamInfo, void *, size_t, size_t *, size_t *) \
    CALL(cuKernelGetParamInfo, void *, size_t, size_t *, size_t *) \
    CALL(cuFuncGetAttribute, int *, int, void *) CALL(cuKernelGetAttribute, int *, int, void *, int) \
    CALL(cuStreamGetCaptureInfo_v2, void *, int *, u64 *, void **, void *, size_t *) \
    CALL(cuThreadExchangeStreamCaptureMode, int *) CALL(cuMemHostRegister_v2, void *, size_t, unsigned) \
    CALL(cuMemHostGetDevicePointer_v2, u64 *, void *, unsigned) \
    CALL(cuStreamWriteValue32_v2, void *, u64, u32, unsigned) CALL(cuIpcGetMemHandle, void *, u64) \
    CALL(cuMemRetainAllocationHandle, u64 *, u64) CALL(cuMemExportToShareableHandle, void *, u64, int, u64) \
    CALL(cuMemRelease, u64) CALL(cuDeviceGetCount, int *) CALL(cuDevicePrimaryCtxGetState, int, unsigned *, int *) \
    CALL(cuDevicePrimaryCtxRetain, void **, int) CALL(cuDevicePrimaryCtxRelease_v2, int)
#define FIELD(name, ...) int (*name)(__VA_ARGS__);
extern struct Driver { OWN_CALLS(FIELD) } driver;
EXPORT extern RecorderLink gpudoctor_recorder_link;
int has_folder(void);
extern const char *folder;         // for the recording; NULL in a process that is not recorded
extern const char *rescue_socket;  // where the supervisor listens after a fault; NULL if memory is not to be read
extern int marks_bulk_copies;      // in the plain run of --deep, since initcheck can miss them

// ---- ring.c ----

#define LONGEST_RECORD ROUND_UP(sizeof(Record) + MOST_ARGUMENT_BYTES, RECORD_ALIGNMENT)

extern Header *header;
// The benchmark clears this, so that steps with and without the recorder can take turns in one process.
EXPORT extern int gpudoctor_recorder_on;
int start_recording(void);

static inline int is_recording(void) {
    return (USUALLY(LOAD(&header)) || start_recording()) && USUALLY(gpudoctor_recorder_on && !LOAD(&header->error));
}

// While a call blocks, other threads can go right round the ring.
static inline int is_still_in_ring(const Call *call) {
    return call->record && LOAD(&header->head) - call->position < RING_BYTES - LONGEST_RECORD;
}

Call begin_call(Kind kind, void *stream, size_t argument_bytes);  // its record is NULL if there is to be none
u64 current_position(void);
u64 current_stack(void);
void publish(Call *call);
int end_call(Call *call, int result);
Call begin_operation(Kind kind, void *stream, u64 target, u64 source, u64 size);
int write_definition(const char *text, size_t length);
u64 define_key(u64 key, const char *name, const char *details);
u64 define_name(const char *name, const char *details);

// ---- grid_ids.c ----

Context *current_context(void);
Context *dead_context(void);
u32 context_number(const Context *context);
void read_grid_id_before(Call *call, Record *record);
void read_grid_id_after(Call *call, Record *record, int takes_one);

// ---- launches.c, graphs.c, streams.c, memory.c, faults.c, exit.c, rescue.c ----

void forget_functions(void);
extern u32 captures;  // that have begun and not ended
void note_if_drained(void *stream);
int is_dump_armed(void);
int was_dumped(void);
COLD void *capturing_graph(void *stream);
COLD void keep_in_graph(void *graph, const Record *record);
void copy_graph(void *to, void *from, int as_child);
void copy_replay_marks(void);
void write_allocations(void);
NOT_INLINED int after_call(int result);
NOT_INLINED int after_wait(int result);
void watch_for_faults(void);
void hold_for_rescue(void);
void check_at_exit(void);

// ---- event_thread.c: the driver's thread that deals with faults and writes dumps ----

#define QUIET_MS 120  // the driver takes 0.1 s over a fault on an idle H100

typedef struct { int is_occupied; int64_t spent_us; } EventThread;
extern int has_callbacks;
int find_event_threads(void);  // gives how many
EventThread event_thread(void);
int hides_event_waits(void);
static inline int has_worked(EventThread before, EventThread now) { return now.spent_us > before.spent_us + 1000; }
int64_t sample_event_thread(void);
int hold_while_fault_in_hand(void);

// ---- guarding.c ----

extern const GuardLink *guard;  // NULL unless guard pages were asked for
void load_guard(void);
int allocate_guarded(u64 *address, u64 size, void *stream, void *pool);  // gives whether it did

// ---- python_stack.c, code_watcher.c, autograd.c ----

int find_python(void);
int is_python_exiting(void);
void record_python_stack(Record *record, Thread *thread);
void find_code_watchers(void);
void ask_to_watch_code(void);
int is_watched(void *interpreter);
u64 code_generation(void);
void find_autograd(void);
void record_autograd(Record *record, Thread *thread);

#pragma GCC visibility pop
