// Counts the code objects that Python makes and frees. While the count stands still, an instruction's address means one
// line, and a stack can be told without reading any code object. Python has code watchers from 3.12.
#include "recorder.h"

HOT_DATA static void *watched_interpreter;
HOT_DATA static u64 code_events;
static int (*add_watcher)(int (*)(int, void *)), (*at_exit)(void (*)(void));
static int (*add_pending_call)(int (*)(void *), void *);
static void *(*main_interpreter)(void), (*clear_error)(void);

int is_watched(void *interpreter) { return interpreter == LOAD(&watched_interpreter); }
u64 code_generation(void) { return LOAD(&code_events); }

static int count_code_event(int event, void *code) {
    (void)event, (void)code;
    __atomic_add_fetch(&code_events, 1, __ATOMIC_RELEASE);
    return 0;
}

// A program that embeds Python may start it again, at the same address and with no watchers.
static void stop_watching(void) { STORE(&watched_interpreter, NULL); }

// An interpreter has room for eight watchers. The program must not get the error if they are taken.
static int start_watching(void *unused) {
    (void)unused;
    if (add_watcher(count_code_event) < 0) clear_error();
    else if (!at_exit(stop_watching)) STORE(&watched_interpreter, main_interpreter());
    return 0;
}

void find_code_watchers(void) {
    add_watcher = dlsym(RTLD_DEFAULT, "PyCode_AddWatcher");
    at_exit = dlsym(RTLD_DEFAULT, "Py_AtExit");
    main_interpreter = dlsym(RTLD_DEFAULT, "PyInterpreterState_Main");
    clear_error = dlsym(RTLD_DEFAULT, "PyErr_Clear");
    if (add_watcher && at_exit && main_interpreter && clear_error)
        add_pending_call = dlsym(RTLD_DEFAULT, "Py_AddPendingCall");
}

// Adding a watcher needs the GIL, so the main thread does it when it next runs Python. Only a thread that has a Python
// frame may ask, since that shows that the interpreter is up.
void ask_to_watch_code(void) {
    __auto_type ask = __atomic_exchange_n(&add_pending_call, NULL, __ATOMIC_RELAXED);
    if (ask) ask(start_watching, NULL);
}
