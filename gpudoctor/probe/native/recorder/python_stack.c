// Records the calling thread's Python stack, without the GIL and without Python's headers.
//
// torch has released the GIL by the time it launches, and a thread's own frames cannot change while it is in C. A
// record holds only a hash of the stack. The first time that a hash is seen, its lines are written out. The same
// lines can have several hashes, since Python changes how it makes a call once that has run a few times.
#include "recorder.h"

#define DEEPEST_STACK 512  // from 3.12, up to half of them stand for C code
#define STACK_SLOTS (1 << 17)
#define RECENT_SLOTS 2048
#define PROBES 8
#define LONGEST_TEXT 1024
#define NO_MODULE 0xFF  // a lesser depth is among the frames that a thread keeps

// Byte offsets in a 64-bit CPython. tests/probe/native runs against every interpreter that it finds.
typedef struct {
    int minor;
    int frame, inner_frame;                                // in the thread's state; and in what that points to, or -1
    int code, previous, instruction, owner, locals;        // in a frame. Before 3.11 the instruction is an index
    int filename, name, first_line, bytecode, line_table;  // in a code object
    int ascii, wide;                                       // where a string's characters start
} Layout;
static const Layout layouts[] = {
    {9, 24, -1, 32, 24, 104, 0, 360, 104, 112, 40, 0, 120, 48, 72},
    {10, 24, -1, 32, 24, 96, 0, 352, 104, 112, 40, 0, 120, 48, 72},
    {11, 56, 8, 32, 48, 56, 69, 72, 112, 120, 72, 184, 136, 48, 72},
    {12, 56, 0, 0, 8, 56, 70, 72, 112, 120, 68, 192, 136, 40, 56},
    {13, 72, -1, 0, 8, 56, 70, 72, 112, 120, 68, 200, 136, 40, 56},
    {14, 72, -1, 0, 8, 56, 74, 80, 112, 120, 68, 208, 136, 40, 56},
};
enum { OBJECT_TYPE = 8, STRING_LENGTH = 16, CACHED_HASH = 24, STRING_STATE = 32, TYPE_HASH = 120, INTERPRETER = 16 };
enum { OWNED_BY_C = 3, TAG_BITS = 3 };
typedef int64_t (*Hasher)(void *);
#define AT(Type, base, offset) (*(Type *)((char *)(base) + (offset)))

// The probe sets this as the interpreter starts to exit, which frees the frames of daemon threads under their feet.
HOT_DATA EXPORT int gpudoctor_recorder_python_exits;
HOT_DATA static Layout layout;
HOT_DATA static void *(*thread_state)(void), *code_type, *main_state;
static void *string_type, *bytes_type;
static int is_main_state_known;
static int (*line_at)(void *, int), (*is_finalizing)(void);
// A stack's hash, with the depth of its innermost nn.Module call in the lowest byte.
static u64 stacks[STACK_SLOTS];
// Small enough to stay in the cache. `check` is the key xor the entry, so halves from two threads match no key.
typedef struct { u64 check, entry; } __attribute__((aligned(16))) RecentStack;
static RecentStack recent_stacks[RECENT_SLOTS];

int is_python_exiting(void) { return LOAD(&gpudoctor_recorder_python_exits); }

// Gives false in a Python whose frames cannot be read.
int find_python(void) {
    const char *(*version)(void) = dlsym(RTLD_DEFAULT, "Py_GetVersion");
    line_at = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line");
    code_type = dlsym(RTLD_DEFAULT, "PyCode_Type");
    string_type = dlsym(RTLD_DEFAULT, "PyUnicode_Type");
    bytes_type = dlsym(RTLD_DEFAULT, "PyBytes_Type");
    is_finalizing = dlsym(RTLD_DEFAULT, "Py_IsFinalizing") ?: dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");
    int minor = 0;
    if (!version || sscanf(version(), "3.%d", &minor) != 1) return dlerror(), !version;
    // Builds without the GIL, and up to 3.12 those that trace references, have larger object headers.
    int is_usual = !strstr(version(), "free-threading") && (minor > 12 || !dlsym(RTLD_DEFAULT, "_Py_ForgetReference"));
    int has_symbols = line_at && code_type && string_type && bytes_type && is_finalizing;
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (layouts[i].minor == minor && is_usual && has_symbols) layout = layouts[i];
    thread_state = layout.minor ? dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState") : NULL;
    find_code_watchers();
    dlerror();
    return thread_state != NULL;
}

// NULL for a frame that stands for C code.
static char *code_of(void *frame) {
    if (layout.owner && AT(uint8_t, frame, layout.owner) >= OWNED_BY_C) return NULL;
    char *code = (char *)(AT(u64, frame, layout.code) & ~(u64)TAG_BITS);
    return USUALLY(AT(void *, code, OBJECT_TYPE) == code_type) ? code : NULL;
}

static int64_t offset_of(void *frame, char *code) {
    if (USUALLY(layout.minor > 10)) return AT(char *, frame, layout.instruction) - (code + layout.bytecode);
    return AT(int, frame, layout.instruction) * (layout.minor == 10 ? 2 : 1);
}

// Everything but plain ASCII is written as a Python escape.
static char *append_string(char *end, void *string) {
    u32 state = AT(u32, string, STRING_STATE), width = state >> 2 & 7, is_compact = state >> 5 & 1,
        is_ascii = state >> 6 & 1;
    const char *data = (char *)string + (is_ascii ? layout.ascii : layout.wide),
               *limit = end + LONGEST_TEXT - sizeof "\\U00000000";
    *end++ = '\t';
    for (int64_t i = 0; is_compact && i < AT(int64_t, string, STRING_LENGTH) && end < limit; i++) {
        u32 each = width == 1 ? AT(uint8_t, data, i) : width == 2 ? AT(uint16_t, data, 2 * i) : AT(u32, data, 4 * i);
        if (each >= ' ' && each <= '~' && each != '\\') *end++ = each;
        else end += sprintf(end, "\\U%08x", each);
    }
    return end;
}

// Writes the stack, innermost frame first, and gives the depth of its module call. Gives -1 if it cannot.
static int define_stack(u64 hash, void *frame) {
    char *text = malloc(32 + 20 * DEEPEST_STACK), *end = text, file[LONGEST_TEXT + 1], place[LONGEST_TEXT + 16];
    if (!text) return -1;
    int module = NO_MODULE;
    end += sprintf(end, "stack\t%lx", hash);
    for (int depth = 0; frame && depth < DEEPEST_STACK; depth++, frame = AT(void *, frame, layout.previous)) {
        char *code = code_of(frame);
        if (!code || offset_of(frame, code) < 0) continue;
        *append_string(file, AT(void *, code, layout.filename)) = '\0';
        char *after_name = append_string(place, AT(void *, code, layout.name));
        *after_name = '\0';
        if (module == NO_MODULE && depth < NO_MODULE && !strcmp(place, "\t_wrapped_call_impl")) module = depth;
        sprintf(after_name, " %d", line_at(code, offset_of(frame, code)));
        end += sprintf(end, "\t%lx", define_name(file + 1, place + 1));
    }
    *end++ = '\n';
    int written = write_definition(text, end - text);
    free(text);
    return written ? module : -1;
}

// Gives the entry of `stacks`, or 0 if the stack could not be written.
COLD static u64 known_stack(u64 hash, void *frame) {
    u64 *slots = &stacks[(hash >> 40) % (STACK_SLOTS - PROBES)], entry;
    int probe = 0;
    ask_to_watch_code();
    for (; (entry = LOAD(&slots[probe])); probe++) {
        if ((entry & ~(u64)NO_MODULE) == hash) return entry;
        if (probe == PROBES - 1) break;  // the last one gives way, and is written again when it comes back
    }
    int module = LOAD(&header->stacks_lost) ? -1 : define_stack(hash, frame);
    if (module < 0) return STORE(&header->stacks_lost, 1), 0;
    STORE(&slots[probe], hash | module);
    return hash | module;
}

// From 3.11 the first thread's state is static data of the interpreter. It is never freed, so it is asked for once.
COLD static void *first_main_state(void) {
    Dl_info library;
    void *state = thread_state();
    if (state) main_state = dladdr(state, &library) ? state : NULL, is_main_state_known = 1;
    return state;
}

static void *state_of(const Thread *thread) {
    if (SELDOM(!thread->is_main)) return is_finalizing() ? NULL : thread_state();
    return USUALLY(main_state) ? main_state : is_main_state_known ? thread_state() : first_main_state();
}

// Python's own hash of a string or of bytes. The base type's function runs no Python and allocates nothing, and it
// caches the same word whichever thread calls it, so it needs no GIL.
static u64 hash_of_text(void *text, void *type) {
    int64_t cached = AT(int64_t, text, CACHED_HASH);
    return USUALLY(cached != -1) ? cached : AT(Hasher, type, TYPE_HASH)(text);
}

// All that decides a frame's file, function and line, or 0 for C code. An address alone would not do: it passes to
// other code as cells, reloaded modules and generated functions come and go.
static u64 hash_of_place(void *frame) {
    char *code = code_of(frame);
    if (!code) return 0;
    u64 hash = hash_of_text(AT(void *, code, layout.filename), string_type);
    hash = mix(hash) + hash_of_text(AT(void *, code, layout.name), string_type);
    hash = mix(hash) + hash_of_text(AT(void *, code, layout.line_table), bytes_type);
    return mix(hash) + ((u64)AT(u32, code, layout.first_line) << 32) + offset_of(frame, code);
}

// Each frame's depth counts, so a hash fixes where the module's call is.
//
// Each step waits for a frame that has left the nearest cache. Most frames lie where the last stack's did, so those are
// fetched ahead. `at` is a copy, so that it stays in registers.
static inline __attribute__((always_inline)) u64 hash_frames(char *frame, Thread *thread, u64 hash, int by_address) {
    const Layout at = layout;
    u64 depth = 0;
#pragma GCC unroll 16
    for (int i = 0; i < FRAMES_AHEAD; i++) __builtin_prefetch(thread->frames[i] + at.previous);
    do {
        if (USUALLY(depth < KEPT_FRAMES)) {
            __builtin_prefetch(thread->frames[depth + FRAMES_AHEAD] + at.previous);
            thread->frames[depth] = frame;
        }
        hash = mix((hash << 27 | hash >> 37) ^ (by_address ? AT(u64, frame, at.instruction) : hash_of_place(frame)));
        frame = AT(char *, frame, at.previous);
    } while (++depth < DEEPEST_STACK && frame);
    thread->depth = depth;
    return USUALLY(hash) ? (mix((hash ^ hash >> 32) + depth) | 0x100) & ~(u64)NO_MODULE : 0;
}

// The hash that records hold. Gives 0 for a stack with no Python code.
NOT_INLINED static u64 hash_by_content(char *frame, Thread *thread) { return hash_frames(frame, thread, 0, 0); }

// A key that reads only the frames, where the content costs several cache misses for each.
static u64 hash_by_address(char *frame, Thread *thread) {
    return hash_frames(frame, thread, mix(code_generation()), 1);
}

COLD static u64 remember_stack(RecentStack *recent, u64 key, u64 hash, char *frame) {
    u64 entry = hash ? known_stack(hash, frame) : 0;
    STORE(&recent->entry, entry), STORE(&recent->check, key ^ entry);
    return entry;
}

void record_python_stack(Record *record, Thread *thread) {
    void *state = SELDOM(!thread_state || is_python_exiting()) ? NULL : state_of(thread);
    void *frame = USUALLY(state) ? AT(void *, state, layout.frame) : NULL;
    if (USUALLY(frame) && layout.inner_frame >= 0) frame = AT(void *, frame, layout.inner_frame);
    if (SELDOM(!frame)) return;
    int trusts_addresses = is_watched(AT(void *, state, INTERPRETER));
    u64 key = USUALLY(trusts_addresses) ? hash_by_address(frame, thread) : hash_by_content(frame, thread);
    RecentStack *recent = &recent_stacks[(key >> 40) % RECENT_SLOTS];
    u64 entry = LOAD(&recent->entry);
    if (SELDOM((LOAD(&recent->check) ^ entry) != key))
        entry = remember_stack(recent, key, trusts_addresses ? hash_by_content(frame, thread) : key, frame);
    u64 module = entry & NO_MODULE;
    record->stack = entry & ~(u64)NO_MODULE;
    if (USUALLY(entry && module != NO_MODULE && module < thread->depth))
        record->owner = AT(u64, thread->frames[module], layout.locals) & ~(u64)TAG_BITS;
}
