// Hooks for CUDA graphs: what each captured, the grid ids that its nodes got, and which of its replays have finished.
//
// Each executable graph has a file PID.NUMBER.graph for as long as it lives.
#include "recorder.h"

#define MOST_CAPTURED_BYTES (64 * MIB)
#define GRAPH_BUCKETS 1024
#define LATE_REMOVALS 16  // a graph may be destroyed while a replay is in flight, so its file stays a little longer
enum { CAPTURE_ACTIVE = 1, PORTABLE_AND_MAPPED = 3 };

typedef struct { u64 last_grid; u32 grid_ids, context; } GraphHeader;
// Both a graph and an executable graph, whose handles are addresses and so never the same.
typedef struct Graph {
    void *handle;
    struct Graph *next;
    char *records;
    size_t bytes, room;
    GraphHeader ids;
    u64 number, replays;
    int lacks_records;
} Graph;

static Graph *graphs[GRAPH_BUCKETS];
static u64 graph_count, removed[LATE_REMOVALS], removed_count;
HOT_DATA u32 captures;
static u32 replay_count, *replay_marks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Graph **find(void *handle) {
    Graph **at = &graphs[(mix((u64)handle) >> 40) % GRAPH_BUCKETS];
    while (*at && (*at)->handle != handle) at = &(*at)->next;
    return at;
}

static Graph *find_or_add(void *handle) {
    Graph **at = find(handle);
    if (!*at && (*at = calloc(1, sizeof **at))) (*at)->handle = handle;
    return *at;
}

static void forget(void *handle) {
    if (!is_recording()) return;
    pthread_mutex_lock(&lock);
    Graph **at = find(handle), *graph = *at;
    if (graph && graph->number) {
        char path[4200];
        u64 *slot = &removed[removed_count++ % LATE_REMOVALS];
        snprintf(path, sizeof path, "%s/%d.%lu.graph", folder, (int)getpid(), *slot);
        unlink(path);
        *slot = graph->number;
    }
    if (graph) *at = graph->next, free(graph->records), free(graph);
    pthread_mutex_unlock(&lock);
}

// ---- Capturing ----

void *capturing_graph(void *stream) {
    int status = 0;
    void *graph = NULL;
    if (!LOAD(&captures) || stream == LEGACY_STREAM) return NULL;
    return driver.cuStreamGetCaptureInfo_v2(stream, &status, NULL, &graph, NULL, NULL) || status != CAPTURE_ACTIVE
               ? NULL
               : graph;
}

// Gives the copy, or NULL if there is no room.
static Record *append(Graph *graph, const Record *record) {
    if (graph && graph->bytes + record->length > graph->room && graph->room < MOST_CAPTURED_BYTES) {
        size_t room = 2 * (graph->room + record->length);
        char *larger = realloc(graph->records, room);
        if (larger) graph->records = larger, graph->room = room;
    }
    if (!graph || (graph->lacks_records |= graph->bytes + record->length > graph->room)) return NULL;
    graph->bytes += record->length;
    return memcpy(graph->records + graph->bytes - record->length, record, record->length);
}

void keep_in_graph(void *handle, const Record *record) {
    pthread_mutex_lock(&lock);
    append(find_or_add(handle), record);
    pthread_mutex_unlock(&lock);
}

// A child's records lose their stream, which tells the reader that their order says nothing exact of their grid ids.
void copy_graph(void *to, void *from, int as_child) {
    if (!is_recording() || to == from) return;
    pthread_mutex_lock(&lock);
    Graph *source = *find(from), *target = source ? find_or_add(to) : NULL;
    if (target) target->lacks_records |= source->lacks_records;
    for (size_t at = 0; target && at < source->bytes; at += ((Record *)(source->records + at))->length) {
        Record *copy = append(target, (Record *)(source->records + at));
        if (copy && as_child) copy->stream = 0;
    }
    pthread_mutex_unlock(&lock);
}

HOOK(cuGraphClone, void **clone, void *graph) {
    int result = REAL(cuGraphClone)(clone, graph);
    if (!result) forget(*clone), copy_graph(*clone, graph, 0);
    return after_call(result);
}

// A graph that was moved into another goes with no call to say so, and a new one may get its address.
HOOK(cuGraphCreate, void **graph, unsigned flags) {
    int result = REAL(cuGraphCreate)(graph, flags);
    if (!result) forget(*graph);
    return after_call(result);
}

static int began_capture(int result) {
    if (!result) __atomic_add_fetch(&captures, 1, __ATOMIC_RELAXED);
    return after_call(result);
}

#define BEGIN_HOOK(name, default_stream) \
    HOOK(name, void *stream, int mode) { \
        int result = began_capture(REAL(name)(stream, mode)); \
        if (!result && is_recording()) forget(capturing_graph(stream ?: default_stream)); \
        return result; \
    }
TWINS(BEGIN_HOOK, cuStreamBeginCapture_v2, _ptsz)

#define BEGIN_IN_GRAPH_HOOK(name, unused) \
    HOOK(name, void *stream, void *graph, void *dependencies, void *edges, size_t count, int mode) { \
        return began_capture(REAL(name)(stream, graph, dependencies, edges, count, mode)); \
    }
TWINS(BEGIN_IN_GRAPH_HOOK, cuStreamBeginCaptureToGraph, _ptsz)

// A capture that fails may or may not have ended, so it stays counted, which only costs a question at each launch.
// Its graph is gone with no call to say so, and the next graph may get its address.
#define END_HOOK(name, default_stream) \
    HOOK(name, void *stream, void **graph) { \
        void *captured = NULL; \
        int status; \
        driver.cuStreamGetCaptureInfo_v2(stream ?: default_stream, &status, NULL, &captured, NULL, NULL); \
        int result = REAL(name)(stream, graph); \
        if (result) forget(captured); \
        else __atomic_sub_fetch(&captures, 1, __ATOMIC_RELAXED); \
        return after_call(result); \
    }
TWINS(END_HOOK, cuStreamEndCapture, _ptsz)

HOOK(cuGraphDestroy, void *graph) { return forget(graph), REAL(cuGraphDestroy)(graph); }
HOOK(cuGraphExecDestroy, void *executable) { return forget(executable), REAL(cuGraphExecDestroy)(executable); }

// ---- Instantiating ----

// Each version of an executable graph gets a number of its own, since earlier replays may still be queued.
// The file gets all of its records or none: with some missing, an equal launch could be taken for the guilty one.
static void write_graph(void *executable, void *source, GraphHeader ids, u64 replays) {
    forget(executable);
    pthread_mutex_lock(&lock);
    Graph *graph = find_or_add(executable), *captured = *find(source);
    size_t bytes = captured && !captured->lacks_records ? captured->bytes : 0;
    char suffix[32];
    snprintf(suffix, sizeof suffix, "%lu.graph", ++graph_count);
    int file = graph && is_allowed_size(sizeof ids + bytes) ? open_own_file(folder, suffix, O_WRONLY | O_TRUNC) : -1;
    if (graph) graph->number = graph_count, graph->ids = ids, graph->replays = replays;
    int has_header = file >= 0 && write(file, &ids, sizeof ids) == sizeof ids;
    if (has_header && bytes && write(file, captured->records, bytes) != (ssize_t)bytes && ftruncate(file, sizeof ids))
        graph->number = 0;
    if (file >= 0) close(file);
    pthread_mutex_unlock(&lock);
}

// A graph's nodes get their grid ids as it is instantiated, and keep them in every replay and through updates.
#define INSTANTIATE_HOOK(name, parameters, arguments) \
    HOOK(name, void **executable, void *graph, UNPACK parameters) { \
        if (!is_recording()) return REAL(name)(executable, graph, UNPACK arguments); \
        Call call = {.context = current_context()}; \
        Record ids = {.kind = REPLAY, .operation.size = captured_count(graph)}; \
        read_grid_id_before(&call, &ids); \
        int result = REAL(name)(executable, graph, UNPACK arguments); \
        if (result) return after_call(result); \
        read_grid_id_after(&call, &ids, 0); \
        write_graph(*executable, graph, (GraphHeader){ids.last_grid, ids.grid_ids, context_number(call.context)}, 0); \
        return result; \
    }

// At most: the shortest record is taken for each.
static u64 captured_count(void *handle) {
    pthread_mutex_lock(&lock);
    Graph *graph = *find(handle);
    u64 count = graph ? graph->bytes / sizeof(Record) : 0;
    pthread_mutex_unlock(&lock);
    return count;
}

INSTANTIATE_HOOK(cuGraphInstantiateWithFlags, (u64 flags), (flags))
INSTANTIATE_HOOK(cuGraphInstantiateWithParams, (void *options), (options))
INSTANTIATE_HOOK(cuGraphInstantiateWithParams_ptsz, (void *options), (options))
INSTANTIATE_HOOK(cuGraphInstantiate_v2, (void *node, char *log, size_t size), (node, log, size))

static int updated(int result, void *executable, void *source) {
    if (result || !is_recording()) return after_call(result);
    pthread_mutex_lock(&lock);
    Graph *graph = *find(executable), before = graph ? *graph : (Graph){0};
    pthread_mutex_unlock(&lock);
    write_graph(executable, source, before.ids, before.replays);
    return result;
}

HOOK(cuGraphExecUpdate, void *executable, void *graph, void *node, void *outcome) {
    return updated(REAL(cuGraphExecUpdate)(executable, graph, node, outcome), executable, graph);
}

HOOK(cuGraphExecUpdate_v2, void *executable, void *graph, void *outcome) {
    return updated(REAL(cuGraphExecUpdate_v2)(executable, graph, outcome), executable, graph);
}

// ---- Replaying ----

// The host queues many replays ahead, and all have the same grid ids. So after each one, the GPU writes its number to
// a page of host memory, which stays readable when the context is dead. On an H100 that adds about 2 µs a replay.
static u64 marks_on_device(void) {
    u64 address = 0;
    pthread_mutex_lock(&lock);
    if (!replay_marks) {
        void *pages =
            mmap(NULL, sizeof header->replay_marks, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        replay_marks = pages == MAP_FAILED ? NULL : pages;
    }
    u32 *marks = replay_marks;
    pthread_mutex_unlock(&lock);
    // Asked each time, because the pages are unregistered when the context that registered them ends.
    if (marks && driver.cuMemHostGetDevicePointer_v2(&address, marks, 0)) {
        int mode = RELAXED_CAPTURE;  // or another thread's capture would be spoiled
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        driver.cuMemHostRegister_v2(marks, sizeof header->replay_marks, PORTABLE_AND_MAPPED);
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        if (driver.cuMemHostGetDevicePointer_v2(&address, marks, 0)) address = 0;
    }
    return address;
}

void copy_replay_marks(void) {
    pthread_mutex_lock(&lock);
    if (replay_marks) memcpy(header->replay_marks, replay_marks, sizeof header->replay_marks);
    pthread_mutex_unlock(&lock);
}

static void withdraw_mark(const Call *call) {
    if (is_still_in_ring(call)) call->record->operation.source = 0;
}

// The record's target is the graph's number, its source the number of the mark or 0, and its size which replay it is.
static int replay(int (*launch)(void *, void *), void *executable, void *stream, void *default_stream) {
    if (!is_recording()) return launch(executable, stream);
    pthread_mutex_lock(&lock);
    Graph *graph = *find(executable);
    u64 number = graph ? graph->number : 0, count = graph ? ++graph->replays : 0;
    u32 mark = ++replay_count;
    pthread_mutex_unlock(&lock);
    void *queue = stream ?: default_stream;
    u64 marks = capturing_graph(queue) ? 0 : marks_on_device();
    Call call = begin_operation(REPLAY, queue, number, marks ? mark : 0, count);
    int result = launch(executable, stream);
    if (!result && marks && driver.cuStreamWriteValue32_v2(queue, marks + sizeof(u32) * (mark % REPLAY_MARKS), mark, 0))
        withdraw_mark(&call);
    return end_call(&call, result);
}

#define REPLAY_HOOK(name, default_stream) \
    HOOK(name, void *executable, void *stream) { return replay(REAL(name), executable, stream, default_stream); }
TWINS(REPLAY_HOOK, cuGraphLaunch, _ptsz)
