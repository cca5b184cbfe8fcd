// The ring of records, and the file of the names and stacks that they refer to.
#include "recorder.h"

#include <sys/prctl.h>
#include <sys/syscall.h>

#define MOST_DEFINITION_BYTES (64 * MIB)
#define NAME_SLOTS 65536
#define PREFETCH_DISTANCE 2048

HOT_DATA Header *header;
HOT_DATA EXPORT int gpudoctor_recorder_on = 1;
HOT_DATA static char *ring;
static pthread_once_t starting = PTHREAD_ONCE_INIT;
static u64 definition_bytes, names[NAME_SLOTS];
HOT_DATA static int launches_block;
static __thread Thread this_thread;
HOT_DATA static Thread main_thread;
HOT_DATA static void *main_thread_pointer;

// The driver does not work in the child of a process that has used it, and the ring is the parent's.
static void stop_in_child(void) { header = NULL; }

// A record that starts near the ring's end runs on into spare room after it, so that none is split.
static void start(void) {
    Header *mapped = has_folder() ? map_own_file(folder, "ring", sizeof(Header) + RING_BYTES + LONGEST_RECORD) : NULL;
    if (!mapped) return;
    int file = open_own_file(folder, "names", O_WRONLY | O_TRUNC);
    if (file >= 0) close(file);
    ring = memset(mapped + 1, 0, RING_BYTES);  // its page faults come now, and not among the launches
    mapped->ring_bytes = mapped->head = RING_BYTES;  // not 0, which is what an unwritten record says
    memcpy(mapped->magic, "gpudrec1", sizeof mapped->magic);
    mapped->stacks_lost = !find_python();
    launches_block = atoi(getenv("CUDA_LAUNCH_BLOCKING") ?: "0");
    find_autograd();
    watch_for_faults();
    atexit(check_at_exit);
    load_guard();
    pthread_atfork(NULL, NULL, stop_in_child);
    STORE(&header, mapped);
}

// Until CUDA is initialised, a process may fork children that use it and need rings of their own.
COLD int start_recording(void) {
    void *context;
    if (driver.cuCtxGetCurrent(&context)) return 0;
    pthread_once(&starting, start);
    return header != NULL;
}

static void *thread_pointer(void) {
    void *pointer;
#if defined(__x86_64__)
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
#else
    __asm__("mrs %0, tpidr_el0" : "=r"(pointer));
#endif
    return pointer;
}

COLD static void describe_thread(Thread *thread) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    thread->id = syscall(SYS_gettid);
    thread->is_main = thread->id == (u32)getpid();
    thread->runs_backward = !strncmp(name, "pt_autograd", 11);
    // To prefetch from NULL would walk the page tables every time.
    for (size_t i = 0; i < COUNT_OF(thread->frames); i++) thread->frames[i] = (char *)&main_thread;
    if (thread->is_main) main_thread = *thread, STORE(&main_thread_pointer, thread_pointer());
}

// A library that is loaded late reaches its thread-local data through the loader's code, which is cold by then. The
// main thread makes most launches, and is spared that.
static Thread *current_thread(void) {
    if (USUALLY(LOAD(&main_thread_pointer) == thread_pointer())) return &main_thread;
    if (!this_thread.id) describe_thread(&this_thread);
    return &this_thread;
}

u64 current_position(void) { return LOAD(&header) ? LOAD(&header->head) : 0; }

u64 current_stack(void) {
    Record record = {0};
    if (LOAD(&header)) record_python_stack(&record, current_thread());
    return record.stack;
}

Call begin_call(Kind kind, void *stream, size_t argument_bytes) {
    if (SELDOM(!is_recording())) return (Call){0};
    u32 length = ROUND_UP(sizeof(Record) + argument_bytes, RECORD_ALIGNMENT);
    Call call = {.position = __atomic_fetch_add(&header->head, length, __ATOMIC_RELAXED), .context = current_context()};
    Record *record = call.record = (Record *)(ring + call.position % RING_BYTES);
    // The ring is larger than a core's cache, so as many lines as this record takes are fetched for later ones.
    u32 fetched = length < PREFETCH_DISTANCE ? length : PREFETCH_DISTANCE;
    for (const char *end = (char *)record + length + PREFETCH_DISTANCE, *at = end - fetched; at < end;)
        __builtin_prefetch(at, 1, 2), at += RECORD_ALIGNMENT;
    Thread *thread = current_thread();
    call.graph = SELDOM(LOAD(&captures)) && stream ? capturing_graph(stream) : NULL;
    HOT_DATA static Record blank;  // for zeros, gcc picks a string instruction that is slow to start
    const Record *zeros = &blank;
    __asm__("" : "+r"(zeros));
    *record = *zeros;
    record->length = length, record->kind = kind, record->flags = call.graph ? CAPTURED : 0;
    record->thread = thread->id, record->context = context_number(call.context), record->stream = (u64)stream;
    record_python_stack(record, thread);
    record_autograd(record, thread);
    return call;
}

static int may_take_a_grid_id(const Call *call, Kind kind) { return USUALLY(!call->graph && kind <= MEMSET); }

// Before the call is passed on, since the process may not survive it.
void publish(Call *call) {
    if (may_take_a_grid_id(call, call->record->kind)) read_grid_id_before(call, call->record);
    STORE(&call->record->position, call->position);
}

STRAIGHT int end_call(Call *call, int result) {
    Record *record = call->record;
    if (USUALLY(is_still_in_ring(call))) {
        if (SELDOM(result)) record->flags |= REFUSED;
        if (may_take_a_grid_id(call, record->kind)) read_grid_id_after(call, record, !result && record->kind == LAUNCH);
        if (SELDOM(call->graph) && !result) keep_in_graph(call->graph, record);
    }
    return SELDOM(launches_block) && !call->graph ? after_wait(result) : SELDOM(result) ? after_call(result) : 0;
}

STRAIGHT Call begin_operation(Kind kind, void *stream, u64 target, u64 source, u64 size) {
    Call call = begin_call(kind, stream, 0);
    if (call.record) {
        call.record->operation.target = target;
        call.record->operation.source = source;
        call.record->operation.size = size;
        publish(&call);
    }
    return call;
}

// The file is opened anew each time: definitions are rare, and a program may close descriptors that it does not know.
int write_definition(const char *text, size_t length) {
    u64 size = __atomic_add_fetch(&definition_bytes, length, __ATOMIC_RELAXED);
    int file = size <= MOST_DEFINITION_BYTES && is_allowed_size(size)
                   ? open_own_file(folder, "names", O_WRONLY | O_APPEND)
                   : -1;
    if (file < 0) return 0;
    int written = write(file, text, length) == (ssize_t)length;
    close(file);
    return written;
}

static u64 hash_of(u64 hash, const char *text) {
    while (*text) hash = mix(hash ^ (unsigned char)*text++) + (hash >> 32);
    return hash;
}

// Gives the key by which records refer to a name.
u64 define_name(const char *name, const char *details) {
    return define_key(hash_of(hash_of(1, name), details) | 1, name, details);
}

// A name whose slot another has taken is merely written again.
COLD u64 define_key(u64 key, const char *name, const char *details) {
    char *line;
    if (__atomic_exchange_n(&names[(key >> 32) % NAME_SLOTS], key, __ATOMIC_RELAXED) != key) {
        int length = asprintf(&line, "name\t%lx\t%s\t%s\n", key, name, details);
        if (length > 0) write_definition(line, length), free(line);
    }
    return key;
}
