// Watches what pages cannot: the bytes between a tensor's end and its alignment, and freed memory that is still mapped.
//
// A watched tensor has a pattern in those bytes. When it is freed its block is held back. At the stream's next
// allocation, which is when torch might have reused the block, its start is filled with poison. Both are read back
// before reuse. That takes several calls to the driver, so a program that allocates fast has only some tensors watched.
#include "guard.h"

#define POISON 0x7FFF  // repeated, it is NaN in every floating type, and far out of range as an index
#define MOST_CREDIT 4096
#define MS_PER_CREDIT 8  // a watched tensor takes some 80 us of the host's time, so this comes to 1%
#define MOST_HELD 128
#define MOST_HELD_BYTES (512 * MIB)
#define LARGEST_HELD (64 * MIB)
#define POISONED_BYTES 65536  // from the start of a freed tensor
#define MOST_EXPOSURES 64
#define EXPOSURE_LIMIT_MS 500
enum { NON_BLOCKING = 1 };

Block *held;  // the oldest first
static u64 held_count, held_bytes;
static int any_awaits_poison;

// ---- Reading and writing, on a stream that waits for none of the program's ----

static void *own_stream(int device) {
    void **stream = &devices[device].own_stream;
    return *stream || !cuStreamCreate(stream, NON_BLOCKING) ? *stream : (*stream = NULL);
}

int read_device(void *to, u64 from, u64 size, int device) {
    void *stream = own_stream(device);
    return stream ? cuMemcpyDtoHAsync_v2(to, from, size, stream) ?: cuStreamSynchronize(stream) : NO_MEMORY;
}

int write_device(u64 to, void *from, u64 size, int device) {
    void *stream = own_stream(device);
    return stream ? cuMemcpyHtoDAsync_v2(to, from, size, stream) ?: cuStreamSynchronize(stream) : NO_MEMORY;
}

static int can_queue_on(void *stream) {
    int capturing = 0;
    return !is_capturing() && !cuStreamIsCapturing(stream, &capturing) && !capturing;
}

static int mark(Block *block, void *stream) {
    if (!block->event && cuEventCreate(&block->event, NO_TIMING)) return block->event = NULL, NO_MEMORY;
    return cuEventRecord(block->event, stream);
}

// ---- Laying patterns ----

static u64 end_of(const Block *block) { return block->row->address + block->row->size; }

// Against the end's guard, it is what alignment leaves. At the start, it is as much as a vector store would reach.
static u64 tail_size(const Block *block) {
    return at_start ? ROUND_UP(end_of(block), ALIGNMENT) - end_of(block) : block->base + block->span - end_of(block);
}

// Half of the credit is kept for tensors with a tail, since for those there is no other check.
static int can_afford(int has_tail) {
    static int64_t credit = MOST_CREDIT, paid_at;
    int64_t now = now_ms() / MS_PER_CREDIT;
    credit += now - paid_at, paid_at = now;
    if (credit > MOST_CREDIT) credit = MOST_CREDIT;
    return credit > (has_tail ? 0 : MOST_CREDIT / 2) && credit--;
}

static int poison(const Block *block, u64 size, void *stream) {
    return size > 1 ? cuMemsetD16Async(block->row->address, POISON, size / 2, stream) : 0;
}

static u64 poisoned_size(const Block *block) {
    return block->row->size < POISONED_BYTES ? block->row->size / 2 * 2 : POISONED_BYTES;
}

// Memory with no stream is ready when this returns, and is read back as it is freed, which costs no credit.
void watch(Block *block) {
    int is_plain = block->stream == NO_STREAM;
    u64 tail = tail_size(block);
    int is_worth_it = tail || (!block->slab && block->span <= LARGEST_HELD);
    int is_wanted = is_plain ? tail != 0 : is_worth_it && can_afford(tail != 0);
    if (!poisons_fresh_memory && !(is_wanted && tail)) {
        block->watch = is_wanted && !block->pool ? WATCHED : UNWATCHED;
        return;
    }
    void *stream = is_plain ? own_stream(block->device) : block->stream;
    if (is_plain ? !stream : !can_queue_on(stream)) return;
    int error = poisons_fresh_memory ? poison(block, block->row->size, stream) : 0;
    if (!error && is_wanted && tail)
        error = cuMemsetD8Async(end_of(block), PATTERN, tail, stream) ?: mark(block, stream);
    if (is_plain) error |= cuStreamSynchronize(stream);
    if (is_wanted && !error) block->watch = WATCHED;
}

// ---- Reading them back ----

void report_stray(const Block *block, u32 kind, u64 first, u64 end, int is_inferred) {
    const Row *row = block->row;
    u64 until = block->watch >= HELD && kind != AFTER_FREE ? block->until : recorder ? recorder->position() : 0;
    u64 since = kind == AFTER_FREE ? block->until : block->since;
    if (summary->stray_count == COUNT_OF(summary->strays)) return;
    if (kind == AFTER_END && has_slack(row->site) && end <= row->address + ROUND_UP(row->size, SLACK)) return;
    summary->strays[summary->stray_count] =
        (StrayWrite){row->address, row->size, first, end, since, until, row->site, kind, is_inferred, 0};
    summary->stray_count++;
}

// `address` is even where the two bytes of `expected` differ.
static void compare(Block *block, u32 kind, u64 address, u64 size, uint16_t expected) {
    static uint8_t copy[POISONED_BYTES];
    const uint8_t *pair = (const uint8_t *)&expected;
    if (!size || read_device(copy, address, size, block->device)) return;
    if (size > 2 && !memcmp(copy, pair, 2) && !memcmp(copy, copy + 2, size - 2)) return;  // far quicker than the loops
    u64 first = 0, end = size;
    while (first < end && copy[first] == pair[first % 2]) first++;
    while (first < end && copy[end - 1] == pair[(end - 1) % 2]) end--;
    if (first < end) report_stray(block, kind, address + first, address + end, 0);
}

static int is_settled(const Block *block) { return !block->event || !cuEventQuery(block->event); }

// A pattern that is still queued is not there yet, and would read as damaged.
void inspect(Block *block, int device) {
    if (block->device != device || block->watch == UNWATCHED || !is_settled(block)) return;
    compare(block, AFTER_END, end_of(block), tail_size(block), PATTERN * 0x101);
    if (block->watch == POISONED) compare(block, AFTER_FREE, block->row->address, poisoned_size(block), POISON);
    block->watch = UNWATCHED;
}

// ---- Holding freed blocks back ----

int hold(Block *block) {
    if (block->watch != WATCHED || is_capturing()) return 0;
    if (held_count >= MOST_HELD || held_bytes + block->span > MOST_HELD_BYTES) return 0;
    Block **at = &held;
    while (*at) at = &(*at)->next;
    push(at, block);
    held_count++, held_bytes += block->span;
    block->watch = HELD, any_awaits_poison = 1;
    if (recorder) block->until = recorder->position(), block->freed_at = recorder->stack();
    return 1;
}

// The poison is wiped: a program may count on finding no NaN in a new tensor's unwritten part.
static Block *let_go(Block **at) {
    static uint8_t zeros[POISONED_BYTES];
    Block *block = *at;
    u64 poisoned = block->watch == POISONED ? poisoned_size(block) : 0;
    held_count--, held_bytes -= block->span;
    inspect(block, block->device);
    if (poisoned) write_device(block->row->address, zeros, poisoned, block->device);
    return pop(at);
}

// Only `stream` is touched, since another may have been destroyed.
static void poison_held(int device, void *stream) {
    any_awaits_poison = 0;
    for (Block *each = held; each; each = each->next) {
        if (each->watch != HELD) continue;
        if (each->device != device || each->stream != stream || !can_queue_on(stream)) any_awaits_poison = 1;
        else each->watch = poison(each, poisoned_size(each), stream) || mark(each, stream) ? UNWATCHED : POISONED;
    }
}

// Half of the room is kept free for new blocks.
void review_held(int device, void *stream) {
    if (!held || stream == NO_STREAM || is_capturing()) return;
    if (any_awaits_poison) poison_held(device, stream);
    for (Block **at = &held; *at && (held_count > MOST_HELD / 2 || held_bytes > MOST_HELD_BYTES / 2);) {
        if ((*at)->device != device) at = &(*at)->next;
        else if (is_settled(*at)) make_spare(let_go(at));
        else break;
    }
}

// The device must be idle.
void release_held(int device) {
    for (Block **at = &held; *at;) {
        if ((*at)->device == device) make_spare(let_go(at));
        else at = &(*at)->next;
    }
}

// A kernel is about to get a pointer into a freed tensor. That proves nothing, so the tensor is unmapped, and the
// kernel faults only if it uses the pointer. An operator may free a temporary and then launch on it, within one call.
void expose_if_held(u64 pointer, void *stream) {
    static int exposures;
    Block **at = &held;
    while (*at && pointer - (*at)->row->address >= (*at)->row->size) at = &(*at)->next;
    Block *block = *at;
    if (!block || block->slab || (block->stream ?: LEGACY_STREAM) != stream || exposures == MOST_EXPOSURES) return;
    if (is_capturing() || (block->watch != POISONED && block->freed_at == recorder->stack())) return;
    exposures++;
    int mode = enter_device(block->device);
    if (can_queue_on(stream) && !mark(block, stream)) {
        int64_t deadline = now_ms() + EXPOSURE_LIMIT_MS;
        while (cuEventQuery(block->event) == NOT_READY && now_ms() < deadline) usleep(100);
        if (is_settled(block)) retire(let_go(at));
    }
    leave_device(mode);
}
