// Loads the driver that the program would have loaded alone, and exports each of its functions as a jump.
//
// A jump leads to a hook or straight to the driver. The library has no link-time tie to any driver and the same
// name and exports as the real one, so a program that is linked against it runs without it.
#include "recorder.h"

#include <link.h>
#include <sys/stat.h>

#define DRIVER_NAME "libcuda.so.1"
enum { SYMBOL_NOT_FOUND = 500 };

HOT_DATA struct Driver driver;
RecorderLink gpudoctor_recorder_link = {NULL, &captures, current_position, current_stack};
const char *folder, *rescue_socket;
int marks_bulk_copies;
static Hook *hooks;
static int is_hooked;

// The build writes exports.h: JUMP(index, name) for each function of this machine's driver, and DATA for a variable.
#define JUMP(index, name) #name,
#define DATA JUMP
static const char *const exported_names[] = {
#include "exports.h"
};
#undef JUMP
#undef DATA
__attribute__((used, visibility("hidden"))) void *jump_targets[COUNT_OF(exported_names)];

#if defined(__x86_64__)
#define JUMP_TO(index) "endbr64\n jmp *jump_targets+8*" #index "(%rip)\n"
#elif defined(__aarch64__)
#define JUMP_TO(index) \
    "hint 34\n adrp x16, jump_targets+8*" #index "\n ldr x16, [x16, :lo12:jump_targets+8*" #index "]\n br x16\n"
#endif
#define JUMP(index, name) \
    __asm__(".pushsection .text\n.balign 16\n.globl " #name "\n.type " #name ", %function\n" #name \
            ":\n" JUMP_TO(index) ".size " #name ", .-" #name "\n.popsection");
// `dlsym` gives what an indirect function's resolver returns, which is the one way to forward a variable.
#define DATA(index, name) \
    static void (*find_##name(void))(void) { return jump_targets[index]; } \
    EXPORT void name(void) __attribute__((ifunc("find_" #name)));
#include "exports.h"

void add_hook(Hook *hook) {
    hook->next = hooks;
    hooks = hook;
}

static void *hooked(void *entry) {
    for (Hook *hook = hooks; entry && is_hooked && hook; hook = hook->next)
        if (*hook->real == entry) return hook->ours;
    return entry;
}

// The runtime and NVIDIA's libraries get every entry point from these two.
HOOK(cuGetProcAddress, const char *name, void **entry, int version, u64 flags) {
    int result = REAL(cuGetProcAddress)(name, entry, version, flags);
    if (!result) *entry = hooked(*entry);
    return result;
}

HOOK(cuGetProcAddress_v2, const char *name, void **entry, int version, u64 flags, int *status) {
    int result = REAL(cuGetProcAddress_v2)(name, entry, version, flags, status);
    if (!result) *entry = hooked(*entry);
    return result;
}

// ---- The loader's search, without the recorder's folder ----

// The build leaves a file of this name beside every recorder, since a nested gpudoctor may bring another.
static int is_recorder_folder(const char *path) {
    char marker[4200];
    snprintf(marker, sizeof marker, "%s/exports.h", path);
    return strstr(path, "/recorder-") && !access(marker, F_OK);
}

static Dl_serinfo *search_path_of(void *library) {
    Dl_serinfo size, *paths = NULL;
    if (!dlinfo(library, RTLD_DI_SERINFOSIZE, &size) && (paths = malloc(size.dls_size))) {
        dlinfo(library, RTLD_DI_SERINFOSIZE, paths);
        dlinfo(library, RTLD_DI_SERINFO, paths);
    }
    return paths;
}

static void *open_in(const Dl_serinfo *paths, unsigned from, unsigned to) {
    void *real = NULL;
    for (const Dl_serpath *each = (Dl_serpath *)paths->dls_serpath + from; !real && from < to; from++, each++) {
        char path[4200];
        snprintf(path, sizeof path, "%s/" DRIVER_NAME, each->dls_name);
        if (!is_recorder_folder(each->dls_name)) real = dlopen(path, RTLD_LAZY);
    }
    return real;
}

// Entries for another architecture fail to load, and so are passed over as the loader passes over them.
static void *open_from_cache(void) {
    typedef struct { u32 flags, name, path, unused; u64 capabilities; } Entry;
    typedef struct { char magic[20]; u32 count, unused[6]; Entry entries[]; } Cache;
    struct stat status;
    int file = open("/etc/ld.so.cache", O_RDONLY | O_CLOEXEC);
    char *data =
        file < 0 || fstat(file, &status) ? MAP_FAILED : mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (file >= 0) close(file);
    if (data == MAP_FAILED) return NULL;
    void *real = NULL;
    const Cache *cache = memmem(data, status.st_size, "glibc-ld.so.cache1.1", sizeof cache->magic);
    for (u32 i = 0; cache && !real && i < cache->count; i++)
        if (!strcmp((char *)cache + cache->entries[i].name, DRIVER_NAME))
            real = dlopen((char *)cache + cache->entries[i].path, RTLD_LAZY);
    munmap(data, status.st_size);
    return real;
}

static int needs_the_driver(const struct link_map *library) {
    const char *strings = NULL;
    for (const ElfW(Dyn) *entry = library->l_ld; entry && entry->d_tag; entry++)
        if (entry->d_tag == DT_STRTAB) strings = (const char *)entry->d_un.d_ptr;
    for (const ElfW(Dyn) *entry = library->l_ld; strings && entry->d_tag; entry++)
        if (entry->d_tag == DT_NEEDED && !strcmp(strings + entry->d_un.d_val, DRIVER_NAME)) return 1;
    return 0;
}

// The run paths that count are those of the library that is linked against the driver, or else the program's.
static struct link_map *requester(struct link_map *library) {
    while (library->l_prev) library = library->l_prev;
    for (struct link_map *each = library; each; each = each->l_next)
        if (needs_the_driver(each)) return each;
    return library;
}

// A search path ends with the system's folders, and the cache comes just before those. Our own run path is our
// folder, so whatever follows it in our search path is the system's.
static void *open_real_driver(void) {
    Dl_info unused;
    struct link_map *self = NULL;
    if (!dladdr1(jump_targets, &unused, (void **)&self, RTLD_DL_LINKMAP)) return NULL;
    Dl_serinfo *ours = search_path_of(self), *theirs = search_path_of(requester(self));
    void *real = NULL;
    if (ours && theirs) {
        const Dl_serpath *own = ours->dls_serpath;
        unsigned system = 0, all = theirs->dls_cnt;
        while (system < ours->dls_cnt && system < all && !is_recorder_folder(own[ours->dls_cnt - 1 - system].dls_name))
            system++;
        real = open_in(theirs, 0, all - system) ?: open_from_cache() ?: open_in(theirs, all - system, all);
    }
    free(ours);
    free(theirs);
    return real;
}

// ---- Starting ----

static int not_found(void) { return SYMBOL_NOT_FOUND; }

// At load, since the program may clear its environment, and again at first use, since a fork server's child gets its
// variables late. A launcher may also carry them to another machine, where the folder is not.
static void read_variables(void) {
    const char *wanted = getenv("GPUDOCTOR_RECORDER_DIR"), *socket_name = getenv("GPUDOCTOR_RESCUE_SOCKET");
    if (!wanted) return;
    folder = access(wanted, W_OK) ? NULL : strdup(wanted);
    rescue_socket = folder && socket_name && *socket_name ? strdup(socket_name) : NULL;
    marks_bulk_copies = getenv("GPUDOCTOR_BULK_COPIES") != NULL;
}

int has_folder(void) { return read_variables(), folder != NULL; }

// The reason is a value of `Unrecorded`, in evidence/recorder/data.py. One file serves all processes.
static void decline(const char *reason) {
    char path[4200];
    snprintf(path, sizeof path, "%s/%s.unrecorded", folder ?: "/dev/null", reason);
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (file >= 0) close(file);
    is_hooked = 0;
}

__attribute__((constructor(102))) static void stand_in_for_the_driver(void) {
    void *real = gpudoctor_recorder_link.real_driver = open_real_driver();
    read_variables();
    is_hooked = real != NULL;
#define FIND(name, ...) if (is_hooked && !(driver.name = dlsym(real, #name))) decline("old-driver");
    OWN_CALLS(FIND)
    // The recorder's own calls fail in the normal course of things, and the sanitizer would blame the program for that.
    if (getenv("NV_SANITIZER_INJECTION_PORT_BASE")) decline("sanitizer");
    for (Hook *hook = hooks; real && hook; hook = hook->next) *hook->real = dlsym(real, hook->name);
    for (size_t i = 0; i < COUNT_OF(exported_names); i++)
        jump_targets[i] = hooked(real ? dlsym(real, exported_names[i]) : NULL) ?: not_found;
    dlerror();  // the program must not find an error of ours there
}
