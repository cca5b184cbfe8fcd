// Ties a launch in torch's backward pass, which has no Python stack, to its autograd node and to its forward launch.
//
// Autograd numbers its nodes as the forward pass makes them. Every record has the thread's next number, and one in
// backward has the running node's number and type.
#include "recorder.h"

#define TYPE_SLOTS 512

// torch returns a shared_ptr up to 2.11 and an intrusive_ptr by 2.13. On x86-64 both come back through a hidden first
// argument, and only a shared_ptr fills in `counts`. Other processors pass it otherwise, and get no nodes.
typedef struct { char *node, *counts; } NodePointer;
enum { USE_COUNT = 8, SEQUENCE_IF_INTRUSIVE = 16, SEQUENCE_IF_SHARED = 24, PLAUSIBLE_USES = 1 << 20 };

HOT_DATA static u64 (*next_sequence_number)(void);
static void (*current_node)(NodePointer *);

void find_autograd(void) {
    void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (torch) {
        next_sequence_number = dlsym(torch, "_ZN2at15sequence_number4peekEv");
#if defined(__x86_64__)
        current_node = dlsym(torch, "_ZN5torch8autograd16get_current_nodeEv");
#endif
    }
    dlerror();
}

// The key comes from the type's address, since reading its name at every launch would cost cache misses.
static u64 name_of(const char **type) {
    static u64 defined[TYPE_SLOTS];  // small enough to stay in the cache
    u64 key = mix((u64)type) | 1, *slot = &defined[(key >> 48) % TYPE_SLOTS];
    if (LOAD(slot) != key) STORE(slot, define_key(key, type[1], ""));
    return key;
}

// The engine and the thread both hold the node, so giving our reference back never frees it.
static void record_node(Record *record, Thread *thread) {
    NodePointer pointer = {0};
    current_node(&pointer);
    if (!pointer.node) return;
    u32 *uses = (u32 *)((pointer.counts ?: pointer.node) + USE_COUNT), count = LOAD(uses);
    if (count < 2 || count > PLAUSIBLE_USES) {  // a layout that we do not know
        thread->runs_backward = 0;
        return;
    }
    __atomic_sub_fetch(uses, 1, __ATOMIC_ACQ_REL);
    const char **type = (*(const char ****)pointer.node)[-1];  // its std::type_info, whose second word is its name
    record->flags |= IN_BACKWARD;
    record->owner = name_of(type);
    record->sequence = *(u64 *)(pointer.node + (pointer.counts ? SEQUENCE_IF_SHARED : SEQUENCE_IF_INTRUSIVE));
}

void record_autograd(Record *record, Thread *thread) {
    if (SELDOM(!next_sequence_number || record->kind > MEMSET)) return;
    if (USUALLY(!thread->runs_backward)) record->sequence = next_sequence_number();
    else if (current_node) record_node(record, thread);
}
