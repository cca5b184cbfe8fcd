// Hooks for copies, memsets, events, callbacks and waits.
#include "recorder.h"

#define MOST_QUERIES_IN_A_ROW 256

// `stream` is an expression in the parameters.
#define OPERATION(name, default_stream, kind, parameters, arguments, stream, target, source, size) \
    HOOK(name, UNPACK parameters) { \
        Call call = begin_operation(kind, (stream) ?: default_stream, (u64)(target), (u64)(source), size); \
        return end_call(&call, REAL(name) arguments); \
    }

// ---- Copies. Even an asynchronous one waits, when it ends in pageable memory ----

enum { UNKNOWN_ENDS, UPLOAD, DOWNLOAD, WITHIN_DEVICE };

static int end_copy(Call *call, int ends, int result) {
    if (call->record && ends == WITHIN_DEVICE && call->record->operation.size) call->record->flags |= ON_ONE_DEVICE;
    if (call->record && (ends == UPLOAD || ends == DOWNLOAD)) call->record->flags |= VIA_HOST;
    result = end_call(call, result);
    return ends == UNKNOWN_ENDS || ends == DOWNLOAD ? after_wait(result) : result;
}

#define COPY_HOOK(name, default_stream, ends, parameters, arguments, stream, target, source, size) \
    HOOK(name, UNPACK parameters) { \
        Call call = begin_operation(COPY, (stream) ?: default_stream, target, source, size); \
        return end_copy(&call, ends, REAL(name) arguments); \
    }
#define LINEAR_COPIES(waiting, asynchronous, ends) \
    TWINS(COPY_HOOK, waiting, _ptds, ends, (u64 to, u64 from, size_t size), (to, from, size), NULL, to, from, size) \
    TWINS(COPY_HOOK, asynchronous, _ptsz, ends, (u64 to, u64 from, size_t size, void *stream), \
          (to, from, size, stream), stream, to, from, size)
LINEAR_COPIES(cuMemcpy, cuMemcpyAsync, UNKNOWN_ENDS)
LINEAR_COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, UPLOAD)
LINEAR_COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, DOWNLOAD)
LINEAR_COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, WITHIN_DEVICE)

#define PEER u64 to, void *to_context, u64 from, void *from_context, size_t size
TWINS(COPY_HOOK, cuMemcpyPeer, _ptds, UNKNOWN_ENDS, (PEER), (to, to_context, from, from_context, size), NULL, to, from,
      size)
TWINS(COPY_HOOK, cuMemcpyPeerAsync, _ptsz, UNKNOWN_ENDS, (PEER, void *stream),
      (to, to_context, from, from_context, size, stream), stream, to, from, size)

typedef struct { size_t x, y; int type; u64 host, device, array; size_t pitch; } Plane;
typedef struct { Plane from, to; size_t width, height; } Copy2D;
typedef struct { size_t x, y, z, level; int type; u64 host, device, array, reserved; size_t pitch, height; } Volume;
typedef struct { Volume from, to; size_t width, height, depth; } Copy3D;
enum { IN_HOST_MEMORY = 1 };

#define START(end) (!copy ? 0 : copy->end.type == IN_HOST_MEMORY ? copy->end.host : copy->end.device)
#define PITCHED_COPY(name, suffix, Copy, size) \
    TWINS(COPY_HOOK, name, suffix, UNKNOWN_ENDS, (const Copy *copy), (copy), NULL, START(to), START(from), \
          copy ? size : 0)
#define ASYNCHRONOUS_PITCHED_COPY(name, Copy, size) \
    TWINS(COPY_HOOK, name, _ptsz, UNKNOWN_ENDS, (const Copy *copy, void *stream), (copy, stream), stream, START(to), \
          START(from), copy ? size : 0)
PITCHED_COPY(cuMemcpy2D_v2, _ptds, Copy2D, copy->width * copy->height)
PITCHED_COPY(cuMemcpy2DUnaligned_v2, _ptds, Copy2D, copy->width * copy->height)
PITCHED_COPY(cuMemcpy3D_v2, _ptds, Copy3D, copy->width * copy->height * copy->depth)
ASYNCHRONOUS_PITCHED_COPY(cuMemcpy2DAsync_v2, Copy2D, copy->width * copy->height)
ASYNCHRONOUS_PITCHED_COPY(cuMemcpy3DAsync_v2, Copy3D, copy->width * copy->height * copy->depth)

// ---- Memsets ----

#define MEMSETS(bits, Value) \
    TWINS(OPERATION, cuMemsetD##bits##_v2, _ptds, MEMSET, (u64 to, Value value, size_t count), (to, value, count), \
          NULL, to, 0, count * sizeof(Value)) \
    TWINS(OPERATION, cuMemsetD##bits##Async, _ptsz, MEMSET, (u64 to, Value value, size_t count, void *stream), \
          (to, value, count, stream), stream, to, 0, count * sizeof(Value)) \
    TWINS(OPERATION, cuMemsetD2D##bits##_v2, _ptds, MEMSET, \
          (u64 to, size_t pitch, Value value, size_t width, size_t height), (to, pitch, value, width, height), NULL, \
          to, 0, pitch * height) \
    TWINS(OPERATION, cuMemsetD2D##bits##Async, _ptsz, MEMSET, \
          (u64 to, size_t pitch, Value value, size_t width, size_t height, void *stream), \
          (to, pitch, value, width, height, stream), stream, to, 0, pitch * height)
MEMSETS(8, uint8_t)
MEMSETS(16, uint16_t)
MEMSETS(32, u32)

// ---- Events ----

TWINS(OPERATION, cuEventRecord, _ptsz, EVENT, (void *event, void *stream), (event, stream), stream, event, 0, 0)
TWINS(OPERATION, cuEventRecordWithFlags, _ptsz, EVENT, (void *event, void *stream, unsigned flags),
      (event, stream, flags), stream, event, 0, 0)
TWINS(OPERATION, cuStreamWaitEvent, _ptsz, STREAM_WAIT, (void *stream, void *event, unsigned flags),
      (stream, event, flags), stream, event, 0, 0)

// A callback may tell the host that its stream's work is done, which is how JAX waits.
#define CALLBACK_HOOK(name, default_stream, parameters, arguments) \
    HOOK(name, UNPACK parameters) { \
        STORE(&has_callbacks, 1); \
        Call call = begin_operation(CALLBACK, stream ?: default_stream, 0, 0, 0); \
        return end_call(&call, REAL(name) arguments); \
    }
TWINS(CALLBACK_HOOK, cuLaunchHostFunc, _ptsz, (void *stream, void *function, void *data), (stream, function, data))
TWINS(CALLBACK_HOOK, cuStreamAddCallback, _ptsz, (void *stream, void *function, void *data, unsigned flags),
      (stream, function, data, flags))

// ---- Waits ----

// A wait is recorded once it has succeeded, with the place in the ring at which it began: the work before that is done.
// With neither a stream nor an event, it waited for the whole context.
#define WAIT(call, stream, event) \
    u64 began = is_recording() ? LOAD(&header->head) : 0; \
    int result = after_wait(call); \
    if (!result && began) begin_operation(SYNCHRONIZE, stream, (u64)(event), began, 0); \
    return result;

#define STREAM_WAIT_HOOK(name, default_stream) \
    HOOK(name, void *stream) { WAIT(REAL(name)(stream), stream ?: default_stream, 0) }
TWINS(STREAM_WAIT_HOOK, cuStreamSynchronize, _ptsz)
HOOK(cuEventSynchronize, void *event) { WAIT(REAL(cuEventSynchronize)(event), NULL, event) }

HOOK(cuCtxSynchronize, void) { WAIT(REAL(cuCtxSynchronize)(), NULL, 0) }

// It may name a context that is not the current one, and a record is always the current one's.
HOOK(cuCtxSynchronize_v2, void *context) {
    void *current = NULL;
    if (context && (driver.cuCtxGetCurrent(&current) || current != context))
        return after_wait(REAL(cuCtxSynchronize_v2)(context));
    WAIT(REAL(cuCtxSynchronize_v2)(context), NULL, 0)
}

// Some faults leave no dump, and then every unfinished launch is a suspect. Before a kernel's first launch, which is
// slow anyway and follows a pause if it was just compiled, the stream is asked whether all earlier work has ended.
void note_if_drained(void *stream) {
    if (LOAD(&captures)) return;
    u64 began = LOAD(&header->head);
    int mode = RELAXED_CAPTURE;  // another thread may be about to begin a capture
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    int is_drained = !driver.cuStreamQuery(stream) && !was_dumped();
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (is_drained) begin_operation(SYNCHRONIZE, stream, 0, began, 0);
}

// A query that succeeds is a wait: that is how torch learns that memory given to `record_stream` is free. Only a few
// are recorded with no other call between them, or a loop that polls would soon fill the ring.
static int queried(int result, u64 began, void *stream, void *event) {
    static u64 head_after_last, in_a_row;
    static void *last_handle;
    if ((result = after_wait(result)) || !began) return result;
    int is_repeated = __atomic_exchange_n(&last_handle, event ?: stream, __ATOMIC_RELAXED) == (event ?: stream);
    if (began != LOAD(&head_after_last)) STORE(&in_a_row, 0);
    else if (is_repeated) return 0;
    if (__atomic_add_fetch(&in_a_row, 1, __ATOMIC_RELAXED) > MOST_QUERIES_IN_A_ROW) return 0;
    begin_operation(SYNCHRONIZE, stream, (u64)event, began, 0);
    STORE(&head_after_last, LOAD(&header->head));
    return 0;
}

#define QUERY_HOOK(name, stream, event) \
    HOOK(name, void *handle) { \
        u64 began = is_recording() && !LOAD(&captures) ? LOAD(&header->head) : 0; \
        return queried(REAL(name)(handle), began, stream, event); \
    }
QUERY_HOOK(cuStreamQuery, handle ?: LEGACY_STREAM, NULL)
QUERY_HOOK(cuStreamQuery_ptsz, handle ?: PER_THREAD_STREAM, NULL)
QUERY_HOOK(cuEventQuery, NULL, handle)
