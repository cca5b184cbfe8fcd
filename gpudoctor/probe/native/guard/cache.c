// Gives out blocks and takes them back, by torch's rules for reuse, and keeps the cache within a budget.
#include "guard.h"

// tests/benchmarks/guard_memory.py shows what these trade: memory against new mappings.
#define MOST_OVERSIZE 8           // a spare block serves a tensor down to an eighth of its size ...
#define SNUG 1.5                  // ... or down to two thirds ...
#define GROWTH_ALLOCATIONS 32     // ... for this many allocations after one that no spare block could serve
#define ROOMY_DEVICE 3            // such a device could hold this many times what the live tensors ever needed
#define HEADROOM 0.25             // on one, for a tensor that has outgrown a spare block, and for the budget
#define FIRST_BUDGET 1.4          // times the most that the live tensors ever needed ...
#define BUDGET_BASE (1024 * MIB)  // ... and this much more
#define BUDGET_GROWTH 0.1

Pool *pools;
int captures;
static Block *live[BUCKETS], *spare[BUCKETS], *waiting;
static u64 spare_count[DEVICES], spare_bytes[DEVICES];  // of those with pages of their own, outside any graph's pool
static struct { double extra; u64 peak, trimmed; u32 growing; } budgets[DEVICES];

int is_capturing(void) { return captures || (recorder && __atomic_load_n(recorder->captures, __ATOMIC_ACQUIRE)); }

static void visit_list(Block *block, void (*visit)(Block *, int), int argument) {
    for (; block; block = block->next) visit(block, argument);
}

void for_each_block(void (*visit)(Block *, int), int argument) {
    for (size_t i = 0; i < BUCKETS; i++) visit_list(live[i], visit, argument), visit_list(spare[i], visit, argument);
    visit_list(waiting, visit, argument);
    visit_list(held, visit, argument);
}

// ---- Spare blocks. They are listed by stream and by class of size, with eight classes to each doubling ----

static u64 class_step(u64 span) { return (u64)1 << (63 - __builtin_clzll(span) - 3); }
static u64 class_of(u64 span) { return span / class_step(span) * class_step(span); }
static Block **spares_of(u64 span, void *stream) { return &spare[bucket(class_of(span) ^ (u64)stream)]; }

static void count_spare(Block *block, int change) {
    if (block->slab) count_slot(block, -change);
    else if (!block->pool) spare_count[block->device] += change, spare_bytes[block->device] += change * block->span;
}

void make_spare(Block *block) {
    block->watch = UNWATCHED;
    count_spare(block, 1);
    push(spares_of(block->span, block->stream), block);
}

static Block *take(Block **at) { return count_spare(*at, -1), pop(at); }

static Block **find_spare(u64 span, u64 largest, int device, void *stream, Pool *pool) {
    for (u64 size = class_of(span); size <= largest; size += class_step(size))
        for (Block **at = spares_of(size, stream), *each; (each = *at); at = &each->next)
            if (each->span >= span && each->span <= largest && class_of(each->span) == size &&
                each->stream == stream && each->device == device && each->pool == pool)
                return at;
    return NULL;
}

// A tensor lies against its guard whatever the block's size, so a much larger block will do. But not while the program
// is outgrowing its cache: every tensor would then take the block of a larger one, and the waste would add to the peak.
static Block *take_spare(u64 span, int is_small, int device, void *stream, Pool *pool) {
    Block **at = find_spare(span, is_small ? span : span * MOST_OVERSIZE, device, stream, pool);
    u32 *growing = &budgets[device].growing;
    if (is_small || pool) return at ? take(at) : NULL;
    *growing = !at ? GROWTH_ALLOCATIONS : *growing ? *growing - 1 : 0;
    return at && (!*growing || (*at)->span <= span * SNUG) ? take(at) : NULL;
}

// ---- Streams ----

static int record_event(Use *use, int device) {
    void *context = devices[device].context;
    cuCtxPushCurrent_v2(context);
    if (use->stream) cuStreamGetCtx(use->stream, &context);  // the stream may be another device's
    cuCtxSetCurrent(context);
    int error = cuEventCreate(&use->event, NO_TIMING);
    if (!error) error = cuEventRecord(use->event, use->stream);
    cuCtxPopCurrent_v2(&context);
    return error;
}

static int other_streams_passed(Block *block) {
    for (Use **at = &block->uses, *use; (use = *at);) {
        int pending = (!use->event && record_event(use, block->device)) || cuEventQuery(use->event);
        if (pending) { at = &use->next; continue; }
        cuEventDestroy_v2(use->event);
        *at = use->next;
        free(use);
    }
    return !block->uses;
}

static void collect_waiting(void) {
    if (is_capturing()) return;  // events may be neither recorded nor queried during a capture
    for (Block **at = &waiting; *at;) {
        if (other_streams_passed(*at)) make_spare(pop(at));
        else at = &(*at)->next;
    }
}

static Pool *capturing_pool(int device, void *stream) {
    int capturing = 0;
    if (!captures || cuStreamIsCapturing(stream, &capturing) || !capturing) return NULL;
    Pool *pool = pools;
    while (pool && (pool->device != device || !pool->capturing)) pool = pool->next;
    return pool;
}

// ---- Unmapping ----

// After a fault nothing is unmapped, or the table would show a use after free that did not happen.
static int wait_for_device(void) {
    collect_waiting();
    int error = cuCtxSynchronize();
    if (!error) collect_waiting();
    return error;
}

static int can_go(const Block *block, int device) {
    return block->device == device && !(block->pool && block->pool->graphs);
}

void unmap_spares(int device) {
    if (is_capturing() || !devices[device].context) return;
    int mode = enter_device(device);
    Counter *counters = devices[device].counters;
    if (counters[MAPPED_BYTES].current != counters[NEEDED_BYTES].current && !wait_for_device()) {
        release_held(device);
        inspect_slabs(device, 0);
        for (size_t i = 0; i < BUCKETS; i++)
            for (Block **at = &spare[i]; *at;) {
                if (!can_go(*at, device) || ((*at)->slab && !is_in_empty_slab(*at))) at = &(*at)->next;
                else if ((*at)->slab) discard(pop(at));
                else retire(take(at));
            }
        retire_empty_slabs(device);
    }
    leave_device(mode);
}

static int by_age(const void *one, const void *other) {
    u64 first = (*(Block *const *)one)->row->serial, second = (*(Block *const *)other)->row->serial;
    return (first > second) - (first < second);
}

// Unmaps the blocks that have gone unused for longest, which are those of sizes that the program has left behind.
static void unmap_oldest(int device, u64 bytes) {
    Block **blocks = malloc(spare_count[device] * sizeof *blocks);
    size_t found = 0;
    if (!blocks) return;
    for (size_t i = 0; i < BUCKETS; i++)
        for (Block *each = spare[i]; each; each = each->next)
            if (each->device == device && !each->slab && !each->pool) blocks[found++] = each;
    qsort(blocks, found, sizeof *blocks, by_age);
    for (u64 i = 0, gone = 0; i < found && gone < bytes; i++) {
        Block **at = spares_of(blocks[i]->span, blocks[i]->stream);
        while (*at != blocks[i]) at = &(*at)->next;
        gone += blocks[i]->span;
        retire(take(at));
    }
    free(blocks);
}

// Memory is traded for speed only where there is plenty. Headroom cannot be taken back from a live tensor, and a cache
// that fills the device leaves nothing for NCCL, for a kernel's code or for another process.
static int is_roomy(int device, u64 span) {
    const Counter *counters = devices[device].counters;
    size_t unused, total;
    return !devices[device].fraction && !cuMemGetInfo_v2(&unused, &total) &&
           ROOMY_DEVICE * (counters[NEEDED_BYTES].peak + span) <= unused + counters[MAPPED_BYTES].current;
}

// Each trim waits for the device, so it takes a batch. A program that turns its cache over twice with no new peak is
// cycling through more sizes than the budget holds, and gets a larger one.
static void keep_within_budget(int device, u64 span) {
    Counter *counters = devices[device].counters;
    u64 peak = counters[NEEDED_BYTES].peak, wanted = counters[MAPPED_BYTES].current + span;
    if (peak < counters[NEEDED_BYTES].current + span) peak = counters[NEEDED_BYTES].current + span;
    u64 budget = peak * (FIRST_BUDGET + budgets[device].extra) + BUDGET_BASE;
    if (wanted > budget && is_roomy(device, span)) budget += peak * HEADROOM;
    u64 batch = budget / 32;
    if (wanted <= budget || spare_bytes[device] < batch || is_capturing() || wait_for_device()) return;
    unmap_oldest(device, wanted - budget + batch);
    budgets[device].trimmed += wanted - budget + batch;
    if (peak != budgets[device].peak) budgets[device].peak = peak, budgets[device].trimmed = 0;
    if (budgets[device].trimmed > 2 * peak) budgets[device].extra += BUDGET_GROWTH, budgets[device].trimmed = 0;
}

// ---- Room for a kernel that is known to overrun ----

static u32 slack_sites[256];
static size_t slack_site_count;

int has_slack(u32 site) {
    for (size_t i = 0; i < slack_site_count; i++)
        if (slack_sites[i] == site) return 1;
    return 0;
}

// This tensor gets a page after it, and later ones from the same line are placed with room to spare.
void give_slack(Block *block) {
    const Row *row = block->row;
    if (row->size % SLACK == 0) return;
    if (!has_slack(row->site) && slack_site_count < COUNT_OF(slack_sites)) slack_sites[slack_site_count++] = row->site;
    if (block->slab || row->address + ROUND_UP(row->size, SLACK) <= block->base + block->span) return;
    int mode = enter_device(block->device);
    block->watch = UNWATCHED;
    grow_block(block);
    leave_device(mode);
}

// ---- Tensors ----

static void count_tensor(const Block *block, int sign) {
    int64_t size = block->row->size;
    count(block->device, ALLOCATIONS, sign);
    count(block->device, ALLOCATED_BYTES, sign * ROUND_UP(size, 512));  // as torch's own allocator would report it
    count(block->device, REQUESTED_BYTES, sign * size);
    count(block->device, NEEDED_BYTES, sign * (block->slab ? block->span : ROUND_UP((u64)size, PAGE)));
    if (!block->slab && (u64)size <= SMALL) count_small_page(block, sign);
}

// A spare block that is only a little too small says that sizes are growing, and the next step's may be larger still.
static u64 headroom(u64 span, int device, void *stream) {
    if (span < 4 * PAGE || is_capturing() || !find_spare(span * (1 - HEADROOM), span, device, stream, NULL)) return 0;
    return is_roomy(device, span) ? ROUND_UP((u64)(span * HEADROOM), PAGE) : 0;
}

static int new_block(Block **block, u64 span, int device, void *stream) {
    u64 wanted = span + headroom(span, device, stream);
    if (span >= PAGE) keep_within_budget(device, wanted);
    __auto_type make = span < PAGE ? carve_slot : map_block;
    int error = make(block, wanted, device);
    if (error != NO_MEMORY) return error;
    unmap_spares(device);
    return make(block, span, device);
}

int allocate(Block **result, u64 size, u64 alignment, int device, void *stream, u32 site) {
    int error = use_device(device);
    if (error || size >> 48) return error ?: NO_MEMORY;
    void *context = NULL;
    if (!cuCtxGetCurrent(&context) && !context) cuCtxSetCurrent(devices[device].context);  // as cudaMalloc would
    int mode = enter_device(device);
    collect_waiting();
    review_held(device, stream);
    Pool *pool = stream == NO_STREAM ? NULL : capturing_pool(device, stream);
    u32 kind = bucket(mix(size) + site);
    u64 padded = ROUND_UP(size, alignment < SLACK && has_slack(site) ? SLACK : alignment);
    int has_pages = size > SMALL || is_capturing() || deserves_a_page(device, kind);
    u64 span = has_pages ? ROUND_UP(padded, PAGE) : slot_span(padded);
    Block *block = take_spare(span, size <= SMALL, device, stream, pool);
    if (block || !(error = new_block(&block, span, device, stream))) {
        note_tensor(block, at_start ? block->base : block->base + block->span - padded, size, site);
        block->stream = stream, block->pool = pool, block->kind = kind;
        block->since = recorder ? recorder->position() : 0;
        push(&live[bucket(block->row->address)], block);
        count_tensor(block, 1);
        *(has_pages ? &summary->paged : &summary->in_slabs) += 1;
        watch(block);
        *result = block;
    }
    leave_device(mode);
    return error;
}

Block **find_live(u64 address) {
    Block **at = &live[bucket(address)];
    while (*at && (*at)->row->address != address) at = &(*at)->next;
    return at;
}

Block *end_tensor(Block **at) {
    Block *block = pop(at);
    block->row->state = FREED;
    count_tensor(block, -1);
    return block;
}

void release(Block *block) {
    if (block->uses && (is_capturing() || !other_streams_passed(block))) push(&waiting, block);
    else if (!hold(block)) make_spare(block);
}
