// Hooks for kernel launches: each record has the kernel, its grid and its arguments as the kernel sees them.
#include "recorder.h"

#define FUNCTION_BUCKETS 1024
#define MOST_PARAMETERS 1024

// FlashAttention 2, in torch too, fills its last block of rows whatever the tensor's length. torch's own allocator
// rounds up far enough to make that harmless. library_kernels.py names it as well.
#define OVERRUNNING_KERNEL "flash_fwd_splitkv_combine_kernel"

typedef struct { u32 offset, size; } Parameter;
typedef struct Function {
    void *handle;
    struct Function *next;
    u64 name;
    u32 generation, count, bytes;
    uint8_t overruns, is_kernel;
    uint8_t awaits_shared_memory;  // it could copy in bulk once a launch gives it some
    Parameter parameters[];
} Function;

typedef struct { u32 id, unused, value[16]; } Attribute;
typedef struct { u32 grid[3], block[3], shared; void *stream; Attribute *attributes; u32 count; } Config;
enum { COOPERATIVE_ATTRIBUTE = 2, CLUSTER_ATTRIBUTE = 4, BUFFER_POINTER = 1, BUFFER_SIZE = 2 };
enum { STATIC_SHARED_BYTES = 1, BINARY_VERSION = 6, HOPPER = 90 };

// Entries are never freed, so readers need no lock. One from before an unload is checked again before it is used.
static Function *functions[FUNCTION_BUCKETS];
HOT_DATA static u32 generation;
static pthread_mutex_t functions_lock = PTHREAD_MUTEX_INITIALIZER;

void forget_functions(void) { __atomic_add_fetch(&generation, 1, __ATOMIC_RELAXED); }

// The runtime passes a CUkernel where Triton passes a CUfunction, and only a refusal tells the last parameter.
static Function *describe(void *handle) {
    const char *name = NULL;
    int is_kernel = driver.cuFuncGetName(&name, handle) != 0;
    if (is_kernel && driver.cuKernelGetName(&name, handle)) return NULL;
    Function *function = calloc(1, sizeof *function + MOST_PARAMETERS * sizeof(Parameter));
    char *layout = calloc(MOST_PARAMETERS + 2, sizeof " 32768:32768");
    char *end = layout ? layout + sprintf(layout, "%lx", (u64)handle) : NULL;
    size_t offset, size;
    __auto_type ask = is_kernel ? driver.cuKernelGetParamInfo : driver.cuFuncGetParamInfo;
    while (function && layout && function->count < MOST_PARAMETERS && !ask(handle, function->count, &offset, &size) &&
           offset + size <= MOST_ARGUMENT_BYTES) {
        function->parameters[function->count++] = (Parameter){offset, size};
        if (offset + size > function->bytes) function->bytes = offset + size;
        end += sprintf(end, " %u:%u", (u32)offset, (u32)size);
    }
    if (function) function->name = define_name(name ?: "", layout ?: ""), function->is_kernel = is_kernel;
    if (function) function->overruns = name && strstr(name, OVERRUNNING_KERNEL);
    free(layout);
    return function ? realloc(function, sizeof *function + function->count * sizeof(Parameter)) : NULL;
}

// -1 if the driver will not say.
static int attribute_of(void *handle, int is_kernel, int which) {
    int value, device;
    if (!is_kernel) return driver.cuFuncGetAttribute(&value, which, handle) ? -1 : value;
    return driver.cuCtxGetDevice(&device) || driver.cuKernelGetAttribute(&value, which, handle, device) ? -1 : value;
}

COLD static void mark_for_bulk_copies(Function *function) {
    char line[32];
    write_definition(line, sprintf(line, "bulk\t%lx\n", function->name));
    STORE(&function->awaits_shared_memory, 0);
}

// A plain bulk copy needs no tensor map, and the driver shows no code. But it needs Hopper, and shared memory to copy.
static void look_for_bulk_copies(void *handle, Function *function) {
    int version = attribute_of(handle, function->is_kernel, BINARY_VERSION);
    if (version > 0 && version < HOPPER) return;
    if (attribute_of(handle, function->is_kernel, STATIC_SHARED_BYTES)) mark_for_bulk_copies(function);
    else function->awaits_shared_memory = 1;
}

static Function **bucket_of(void *handle) { return &functions[(mix((u64)handle) >> 40) % FUNCTION_BUCKETS]; }

static Function *known_function(void *handle) {
    u32 now = LOAD(&generation);
    Function *each = LOAD(bucket_of(handle));
    while (USUALLY(each) && SELDOM(each->handle != handle || LOAD(&each->generation) != now)) each = each->next;
    return each;
}

// `stream` is the one that it is about to be launched on, if any.
COLD static Function *new_function(void *handle, void *stream) {
    Function **bucket = bucket_of(handle), *each;
    u32 now = LOAD(&generation);
    Function *described = handle ? describe(handle) : NULL;
    if (!described) return NULL;
    if (stream) note_if_drained(stream);
    if (marks_bulk_copies) look_for_bulk_copies(handle, described);
    pthread_mutex_lock(&functions_lock);
    for (each = *bucket; each && (each->handle != handle || each->name != described->name);) each = each->next;
    if (each) {
        STORE(&each->generation, now);
        free(described);
    } else {
        each = described;
        each->handle = handle, each->generation = now, each->next = *bucket;
        STORE(bucket, each);
    }
    pthread_mutex_unlock(&functions_lock);
    return each;
}

static void copy_arguments(char *to, const Function *function, void **parameters, void **extra) {
    if (USUALLY(parameters)) {
        for (const Parameter *each = function->parameters; each < function->parameters + function->count; each++) {
            const char *from = *parameters++;
            if (SELDOM(!from)) break;  // the driver will refuse it
            char *place = to + each->offset;
            u32 size = each->size;
            // Most have 4 or 8 bytes, in any order. Two moves that may overlap copy either, with no call and no jump.
            if (USUALLY(size >= 4 && size <= 8)) memcpy(place, from, 4), memcpy(place + size - 4, from + size - 4, 4);
            else memcpy(place, from, size);
        }
        return;
    }
    void *buffer = NULL;
    size_t size = 0;
    for (; extra && *extra; extra += 2) {
        if ((u64)*extra == BUFFER_POINTER) buffer = extra[1];
        if ((u64)*extra == BUFFER_SIZE && extra[1]) size = *(size_t *)extra[1];
    }
    size = !buffer ? 0 : size < function->bytes ? size : function->bytes;
    if (size) memcpy(to, buffer, size);
    if (size < function->bytes) memset(to + size, 0, function->bytes - size);
}

// Only whole parameters count: a struct's padding may hold any old address. It comes before the launch's record, so
// that the recording has whatever the guard unmaps as gone by then.
COLD static void show_pointers_to_guard(const Function *function, void **parameters, void *stream) {
    for (u32 i = 0; i < function->count && parameters[i]; i++) {
        u64 value = 0;
        if (function->parameters[i].size == sizeof value) memcpy(&value, parameters[i], sizeof value);
        if (value >> 32) guard->before_launch(value, stream);
        for (u32 at = 0; function->overruns && at + sizeof value <= function->parameters[i].size; at += sizeof value)
            guard->allow_overrun(*(u64 *)memcpy(&value, (char *)parameters[i] + at, sizeof value));
    }
}

STRAIGHT static Call begin_launch(void *handle, const Config *config, void *default_stream, void **parameters,
                                  void **extra, void *graph) {
    if (SELDOM(!config || !is_recording())) return (Call){0};
    void *stream = config->stream ?: default_stream;
    Function *function = known_function(handle) ?: new_function(handle, stream);
    if (SELDOM(!function)) return (Call){0};
    if (SELDOM(LOAD(&function->awaits_shared_memory)) && config->shared) mark_for_bulk_copies(function);
    if (SELDOM(guard) && parameters && stream) show_pointers_to_guard(function, parameters, stream);
    Call call = begin_call(LAUNCH, stream, function->bytes);
    Record *record = call.record;
    if (SELDOM(!record)) return call;
    if (SELDOM(graph)) call.graph = graph, record->flags |= CAPTURED;
    record->launch.name = function->name;
    memcpy(record->launch.grid, config->grid, sizeof config->grid);
    memcpy(record->launch.block, config->block, sizeof config->block);
    record->launch.shared = config->shared;
    for (u32 i = 0; config->attributes && i < config->count; i++) {
        const Attribute *attribute = &config->attributes[i];
        if (attribute->id == COOPERATIVE_ATTRIBUTE && attribute->value[0]) record->flags |= COOPERATIVE;
        for (int axis = 0; attribute->id == CLUSTER_ATTRIBUTE && axis < 3; axis++)
            record->launch.cluster[axis] = attribute->value[axis];
    }
    copy_arguments((char *)(record + 1), function, parameters, extra);
    publish(&call);
    return call;
}

#define SHAPE u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz, u32 shared, void *stream

#define LAUNCH_HOOK(name, default_stream) \
    HOT_HOOK(name, void *function, SHAPE, void **parameters, void **extra) { \
        Config config = {{gx, gy, gz}, {bx, by, bz}, shared, stream, NULL, 0}; \
        Call call = begin_launch(function, &config, default_stream, parameters, extra, NULL); \
        return end_call(&call, REAL(name)(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra)); \
    }
TWINS(LAUNCH_HOOK, cuLaunchKernel, _ptsz)

#define COOPERATIVE_HOOK(name, default_stream) \
    HOOK(name, void *function, SHAPE, void **parameters) { \
        Config config = {{gx, gy, gz}, {bx, by, bz}, shared, stream, &(Attribute){COOPERATIVE_ATTRIBUTE, 0, {1}}, 1}; \
        Call call = begin_launch(function, &config, default_stream, parameters, NULL, NULL); \
        return end_call(&call, REAL(name)(function, gx, gy, gz, bx, by, bz, shared, stream, parameters)); \
    }
TWINS(COOPERATIVE_HOOK, cuLaunchCooperativeKernel, _ptsz)

#define CONFIGURED_HOOK(name, default_stream) \
    HOT_HOOK(name, const Config *config, void *function, void **parameters, void **extra) { \
        Call call = begin_launch(function, config, default_stream, parameters, extra, NULL); \
        return end_call(&call, REAL(name)(config, function, parameters, extra)); \
    }
TWINS(CONFIGURED_HOOK, cuLaunchKernelEx, _ptsz)

// A graph that is built node by node, as XLA builds them, gets the same records as one that is captured.
typedef struct { void *function; u32 grid[3], block[3], shared; void **parameters, **extra, *kernel; } KernelNode;
typedef struct { int type, unused[3]; union { KernelNode kernel; void *child; }; } Node;
enum { KERNEL_NODE = 0, CHILD_GRAPH_NODE = 4 };

// The first version of the struct ends before `kernel`, and then has a function.
static int added_kernel(int result, void *graph, const KernelNode *k) {
    if (result) return after_call(result);
    Config config = {.shared = k->shared};
    memcpy(config.grid, k->grid, sizeof k->grid);
    memcpy(config.block, k->block, sizeof k->block);
    Call call = begin_launch(k->function ?: k->kernel, &config, NULL, k->parameters, k->extra, graph);
    return end_call(&call, result);
}

static int added_node(int result, void *graph, const Node *node) {
    if (result) return after_call(result);
    if (node->type == CHILD_GRAPH_NODE) copy_graph(graph, node->child, 1);
    return node->type == KERNEL_NODE ? added_kernel(result, graph, &node->kernel) : 0;
}

#define NODE_HOOK(name, Type, added) \
    HOOK(name, void **node, void *graph, void *dependencies, size_t count, const Type *parameters) { \
        return added(REAL(name)(node, graph, dependencies, count, parameters), graph, parameters); \
    }
NODE_HOOK(cuGraphAddKernelNode, KernelNode, added_kernel)
NODE_HOOK(cuGraphAddKernelNode_v2, KernelNode, added_kernel)
NODE_HOOK(cuGraphAddNode, Node, added_node)

HOOK(cuGraphAddNode_v2, void **node, void *graph, void *dependencies, void *edges, size_t count, const Node *what) {
    return added_node(REAL(cuGraphAddNode_v2)(node, graph, dependencies, edges, count, what), graph, what);
}

HOOK(cuGraphAddChildGraphNode, void **node, void *graph, void *dependencies, size_t count, void *child) {
    int result = REAL(cuGraphAddChildGraphNode)(node, graph, dependencies, count, child);
    return added_node(result, graph, &(Node){.type = CHILD_GRAPH_NODE, .child = child});
}

// Before the unload too, since another thread may get the address for a new function as soon as it is free.
#define UNLOAD_HOOK(name) \
    HOOK(name, void *handle) { \
        forget_functions(); \
        int result = REAL(name)(handle); \
        forget_functions(); \
        return result; \
    }
UNLOAD_HOOK(cuModuleUnload)
UNLOAD_HOOK(cuLibraryUnload)
UNLOAD_HOOK(cuCtxDestroy_v2)
