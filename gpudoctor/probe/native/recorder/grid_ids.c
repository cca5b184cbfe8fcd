// Reads the grid id of each launch, which is how a core dump says which launch it stopped.
//
// The driver numbers the grids of a context, and no call gives the number. Counting calls drifts, because only some
// copies and memsets take an id, and a kernel of ours that read it would show in the program's profile. So the
// recorder finds the driver's own counter: a word near the context that rises with every launch, and is never far
// above the number of calls made. It only reads. With no such word, launches have no ids and the judge says less.
// On driver 580 the counter is in the block that the context's third word points to, and equals %gridid.
#include "recorder.h"

#define POINTERS 8            // of the context's first words, which are followed ...
#define WORDS 8192            // ... to blocks of this many words
#define CALIBRATING_LAUNCHES 3
#define UNSEEN_GRIDS 32       // that calls which are not hooked may have started
#define MOST_CANDIDATES 1024

typedef struct { u32 pointer, word; } Place;
typedef struct {
    u64 blocks[POINTERS][WORDS];
    Place places[MOST_CANDIDATES];
    u32 count, rounds;
    struct { Call call; u32 pointer; } launches[CALIBRATING_LAUNCHES];  // each with the block that its ids came from
} Calibration;

enum { CALIBRATING, FOUND, NOT_FOUND };
struct Context {
    u64 id;
    u64 *handle, *block;  // the counter is read only while `handle[place.pointer]` still points to its block
    Place place;
    int state, is_busy, moved_outside_launches;
    u64 calls;  // that may have taken an id
    u64 pointers[POINTERS];
    Calibration *calibration;
};

static Context contexts[MOST_CONTEXTS];
HOT_DATA static u32 context_count;
static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;

static Context *find_context(u64 id) {
    for (u32 i = LOAD(&context_count); USUALLY(i--);)
        if (USUALLY(contexts[i].id == id)) return &contexts[i];
    return NULL;
}

COLD static Context *new_context(u64 id) {
    Context *context;
    pthread_mutex_lock(&contexts_lock);
    if (!(context = find_context(id))) {
        forget_functions();  // those of a context that has ended may have left their addresses to others
        if (is_dump_armed()) find_event_threads();
        if (context_count < MOST_CONTEXTS) {
            context = &contexts[context_count];
            context->id = id;
            driver.cuCtxGetCurrent((void **)&context->handle);
            int device;
            if (!driver.cuCtxGetDevice(&device)) driver.cuDeviceGetUuid_v2(header->devices[context_count], device);
            STORE(&context_count, context_count + 1);
        }
    }
    pthread_mutex_unlock(&contexts_lock);
    return context;
}

// By id and not by handle, since a device's primary context keeps its handle when it is reset.
Context *current_context(void) {
    u64 id;
    return SELDOM(driver.cuCtxGetId(NULL, &id)) ? NULL : find_context(id) ?: new_context(id);
}

// A dead context may not give its id, and still gives its handle.
Context *dead_context(void) {
    void *handle = NULL;
    driver.cuCtxGetCurrent(&handle);
    for (u32 i = LOAD(&context_count); i--;)
        if (contexts[i].handle == handle) return &contexts[i];
    return LOAD(&context_count) == 1 ? contexts : NULL;
}

u32 context_number(const Context *context) { return context ? context - contexts + 1 : 0; }

// ---- Finding the counter. Memory is read through /proc, where a bad address is an error and no crash ----

static u64 read_word(int memory, const Context *context, Place place) {
    u64 word;
    u64 address = context->pointers[place.pointer] + 8 * place.word;
    return pread(memory, &word, sizeof word, address) == sizeof word ? word : 0;
}

static int open_memory(void) { return open("/proc/self/mem", O_RDONLY | O_CLOEXEC); }

static void read_block(int memory, u64 address, u64 *words, size_t count) {
    ssize_t size = address % 8 ? -1 : pread(memory, words, 8 * count, address);
    size_t known = size < 0 ? 0 : size / 8;
    memset(words + known, 0, 8 * (count - known));
}

COLD static void calibrate_before(Context *context) {
    Calibration *calibration = context->calibration ?: (context->calibration = calloc(1, sizeof *calibration));
    int memory = calibration ? open_memory() : -1;
    if (memory < 0) return;
    if (!calibration->rounds) {
        read_block(memory, (u64)context->handle, context->pointers, POINTERS);
        for (int i = 0; i < POINTERS; i++) read_block(memory, context->pointers[i], calibration->blocks[i], WORDS);
    }
    for (Place *each = calibration->places; each < calibration->places + calibration->count; each++)
        calibration->blocks[each->pointer][each->word] = read_word(memory, context, *each);
    close(memory);
}

// Keeps the candidates that this launch moved. The first block that has any is the likeliest: later ones count the work
// of one channel. The launch gets its ids if the candidates there tell the same.
static void narrow(Context *context, int memory, Record *record, u64 least) {
    Calibration *calibration = context->calibration;
    u32 kept = 0;
    int agree = 1;
    for (Place *each = calibration->places; each < calibration->places + calibration->count; each++) {
        u64 before = calibration->blocks[each->pointer][each->word], after = read_word(memory, context, *each);
        if (after <= before || after < least || after > LOAD(&context->calls) + UNSEEN_GRIDS) continue;
        if (!kept) record->last_grid = before, record->grid_ids = after - before;
        else if (each->pointer == calibration->places[0].pointer)
            agree &= record->last_grid == before && record->grid_ids == after - before;
        calibration->places[kept++] = *each;
    }
    calibration->count = kept;
    if (!agree) record->last_grid = record->grid_ids = 0;
}

// A launch keeps the ids that it got during the search only if they came from the block of the counter that was found.
static void withdraw_wrong_ids(const Calibration *calibration, int found) {
    for (u32 i = 0; calibration && i < calibration->rounds; i++) {
        const Call *call = &calibration->launches[i].call;
        if (is_still_in_ring(call) && (!found || calibration->launches[i].pointer != calibration->places[0].pointer))
            call->record->last_grid = call->record->grid_ids = 0;
    }
}

COLD static void calibrate_after(Context *context, const Call *call) {
    Calibration *calibration = context->calibration;
    Record *record = call->record;
    int memory = calibration ? open_memory() : -1;
    u64 *now = memory < 0 || calibration->rounds ? NULL : malloc(8 * WORDS);
    for (u32 pointer = 0; now && pointer < POINTERS; pointer++) {
        read_block(memory, context->pointers[pointer], now, WORDS);
        for (u32 word = 0; word < WORDS && calibration->count < MOST_CANDIDATES; word++)
            if (now[word] > calibration->blocks[pointer][word] && now[word] <= LOAD(&context->calls) + UNSEEN_GRIDS)
                calibration->places[calibration->count++] = (Place){pointer, word};
    }
    free(now);
    if (memory >= 0) {
        narrow(context, memory, record, ++calibration->rounds);
        calibration->launches[calibration->rounds - 1].call = *call;
        calibration->launches[calibration->rounds - 1].pointer = calibration->places[0].pointer;
        close(memory);
        if (calibration->count && calibration->rounds < CALIBRATING_LAUNCHES) return;
    }
    int found = memory >= 0 && calibration->count && record->grid_ids;
    if (found) {
        context->place = calibration->places[0];
        context->block = (u64 *)context->pointers[context->place.pointer];
    }
    withdraw_wrong_ids(calibration, found);
    free(calibration);
    context->calibration = NULL;
    STORE(&context->state, found ? FOUND : NOT_FOUND);
}

// ---- Reading it ----

static u64 last_grid_id(const Context *context) {
    int is_there = LOAD(&context->handle[context->place.pointer]) == (u64)context->block;
    return USUALLY(is_there) ? LOAD(&context->block[context->place.word]) : 0;
}

// No thread waits for another here: a launch can block, and may be waiting for the very launch that we would hold up.
void read_grid_id_before(Call *call, Record *record) {
    Context *context = call->context;
    if (SELDOM(!context)) return;
    if (USUALLY(LOAD(&context->state) == FOUND)) {
        record->last_grid = last_grid_id(context);
        return;
    }
    __atomic_add_fetch(&context->calls, record->kind == REPLAY ? record->operation.size : 1, __ATOMIC_RELAXED);
    if (record->kind != LAUNCH || __atomic_exchange_n(&context->is_busy, 1, __ATOMIC_ACQUIRE)) return;
    call->calibrates = LOAD(&context->state) == CALIBRATING;
    if (call->calibrates) calibrate_before(context);
    else STORE(&context->is_busy, 0);
}

// A word that counts launches alone would pass every test above, and be wrong once a copy has taken an id. So after a
// copy on the device, the ids are in doubt until the counter has been seen to move for something that is no launch.
void read_grid_id_after(Call *call, Record *record, int takes_one) {
    Context *context = call->context;
    if (SELDOM(call->calibrates)) {
        if (takes_one) calibrate_after(context, call);
        STORE(&context->is_busy, 0);
    } else if (USUALLY(record->last_grid && !(record->flags & REFUSED))) {
        u64 last = last_grid_id(context);
        record->grid_ids = last > record->last_grid ? last - record->last_grid : 0;
        if (USUALLY(record->kind == LAUNCH)) return;
        if (record->flags & VIA_HOST || LOAD(&context->moved_outside_launches)) return;
        if (record->grid_ids) STORE(&context->moved_outside_launches, 1);
        if (record->grid_ids || record->flags & ON_ONE_DEVICE) STORE(&header->grid_ids_in_doubt, !record->grid_ids);
    }
}
