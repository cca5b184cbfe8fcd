// What happens after a fault: the GPU is held until its memory has been read, and the program gets its error in time.
//
// With a core dump armed, the driver stops the GPU, writes the dump, and then lets the GPU go on for some 20 ms before
// it notes the error. Meanwhile queued kernels overwrite the memory, and waits succeed. So the supervisor has the dump
// written through a command, which then writes to the pipe PID.dumped and waits for PID.resume. The driver keeps the
// GPU stopped until that command ends.
#include "recorder.h"

#include <errno.h>
#include <poll.h>
#include <sys/stat.h>

#define ERROR_LIMIT_MS 5000  // on an H100 the error comes 20 to 60 ms after the dump, and later on a crowded one
#define DUMP_QUIET_MS 3000   // the thread that writes a dump can sleep for most of a second
#define AFTER_DUMP_QUIET_MS 100
#define DUMP_LIMIT_MS 30000
#define IDLE_MS 250

static enum { NOT_ARMED, ARMED, HOLDING, RESUMED } dump_state;
static int dumped_pipe, resume_pipe, gave_up_on_error, waited_for_dump;
static pthread_once_t snapshot = PTHREAD_ONCE_INIT;

int is_dump_armed(void) { return LOAD(&dump_state) != NOT_ARMED; }
int was_dumped(void) { return LOAD(&dump_state) > ARMED; }

static void take_snapshot(void) {
    copy_replay_marks();
    write_allocations();
    STORE(&header->has_snapshot, 1);
}

// ---- At the dump ----

// Meanwhile it samples the event thread, for as long as the program keeps calling the driver.
static int await_dump(char *byte) {
    u64 position = 0;
    int64_t last_call = 0;
    struct timespec pause = {0};
    do {
        int64_t next_sample_us = sample_event_thread();
        if (position != current_position()) position = current_position(), last_call = now_ms();
        pause.tv_nsec = 1000 * (now_ms() < last_call + IDLE_MS ? next_sample_us : 1000 * IDLE_MS);
    } while (!ppoll(&(struct pollfd){dumped_pipe, POLLIN, 0}, 1, &pause, NULL));
    return read(dumped_pipe, byte, 1) == 1;
}

static void *answer_dumps(void *unused) {
    pthread_setname_np(pthread_self(), "gpudoctor-dump");
    for (char byte; await_dump(&byte);) {
        int is_first = LOAD(&dump_state) == ARMED;
        STORE(&dump_state, HOLDING);
        pthread_once(&snapshot, take_snapshot);
        if (is_first && rescue_socket) hold_for_rescue();
        STORE(&gave_up_on_error, 0);
        STORE(&dump_state, RESUMED);
        if (write(resume_pipe, &byte, 1) != 1) break;
    }
    return unused;
}

static int open_pipe(const char *suffix) {
    char path[4200];
    snprintf(path, sizeof path, "%s/%d.%s", folder, (int)getpid(), suffix);
    unlink(path);
    return mkfifo(path, 0600) ? -1 : open(path, O_RDWR | O_CLOEXEC);
}

// ---- At the error ----

// The error can also come while the dump is being made or cleared up, and a program that exits then loses the dump, or
// crashes in the driver. So it is held until the driver has been quiet for a while.
static void wait_for_dump(void) {
    if (!is_dump_armed() || LOAD(&waited_for_dump)) return;
    int64_t started = now_ms(), last_work = started;
    int has_thread = find_event_threads();
    for (EventThread now = event_thread(), before; has_thread || LOAD(&dump_state) == HOLDING; usleep(10000)) {
        before = now, now = event_thread();
        if (has_worked(before, now) || LOAD(&dump_state) == HOLDING) last_work = now_ms();
        int quiet_ms = LOAD(&dump_state) == RESUMED ? AFTER_DUMP_QUIET_MS : DUMP_QUIET_MS;
        if (now_ms() > last_work + quiet_ms || now_ms() > started + DUMP_LIMIT_MS) break;
    }
    STORE(&waited_for_dump, 1);
}

static int ends_the_context(int error) {
    return error == 700 || error == 702 || error == 710 || (error >= 714 && error <= 719) || error == 721;
}

// Every thread that meets the error waits here, since any of them might end the process.
int after_call(int result) {
    if (!result || !ends_the_context(result) || !LOAD(&header)) return result;
    int saved = errno;
    u32 none = 0;
    if (__atomic_compare_exchange_n(&header->error, &none, result, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        header->error_context = context_number(dead_context());
    pthread_once(&snapshot, take_snapshot);
    wait_for_dump();
    errno = saved;
    return result;
}

static int context_error(void) {
    int result = driver.cuStreamQuery(PER_THREAD_STREAM);
    return ends_the_context(result) ? result : 0;
}

// A wait that succeeds after a dump would let the program carry on with wrong results. It is held until the error
// comes, and gives that. The dump may be of another device, whose error never comes here, so this runs out only once.
int after_wait(int result) {
    if (result || !LOAD(&header) || !is_dump_armed() || !gpudoctor_recorder_on) return after_call(result);
    if (!was_dumped()) {
        if (!hold_while_fault_in_hand()) return 0;
        // Some faults leave no dump. A query would spoil a capture.
        if (!was_dumped()) return LOAD(&captures) ? 0 : after_call(context_error());
    }
    for (int64_t deadline = now_ms() + DUMP_LIMIT_MS; LOAD(&dump_state) == HOLDING && now_ms() < deadline;)
        usleep(1000);  // no error comes while the GPU is held
    if (LOAD(&gave_up_on_error)) return 0;
    for (int64_t deadline = now_ms() + ERROR_LIMIT_MS; now_ms() < deadline; usleep(1000))
        if ((result = context_error())) return after_call(result);
    STORE(&gave_up_on_error, 1);
    return 0;
}

void watch_for_faults(void) {
    const char *command = getenv("CUDA_COREDUMP_FILE");
    pthread_t thread;
    if (!command || *command != '|' || !strstr(command, ".dumped")) return;
    if ((resume_pipe = open_pipe("resume")) < 0 || (dumped_pipe = open_pipe("dumped")) < 0) return;
    dump_state = ARMED;
    if (start_thread(&thread, answer_dumps)) pthread_detach(thread);
    else dump_state = NOT_ARMED;
}
