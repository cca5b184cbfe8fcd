// Watches the driver's event thread, which is the only sign of a fault between a stray store and its dump.
//
// A store does not hold its kernel up. With a dump armed, on an H100: the GPU stalls for 5 ms, the event thread wakes
// briefly, a wait for the kernel succeeds, and within 1.3 ms the thread sets to work on the dump. A healthy program
// wakes it too: ten times a second, and for each callback and blocking wait. So a wait that ends just after it woke is
// held for a moment, within a budget, to see which it was.
#include "recorder.h"

#include <dirent.h>
#include <errno.h>

#define MOST_THREADS 32     // there is one for each context
#define STALL_US 3000       // a wait that succeeds sooner than this after the last one has met no fault
#define FIRST_WAKE_US 250   // it comes at most this long before the wait ends
#define SECOND_WAKE_US 3000
#define AT_WORK_US 2000     // it takes 50 us over anything but a fault or a callback
#define SAMPLE_US 2000
#define CLOSE_SAMPLE_US 60
#define TICK_US 99700       // an idle thread wakes every 100.2 ms ...
#define CLOSE_FOR_US 1000   // ... and this covers the wake until it sleeps again
#define LIMIT_US 5000000
#define LIMIT_WITH_CALLBACKS_US 150000  // they run on that thread, and one may be waiting for this one
#define BUDGET_US 100000
#define BUDGET_SHARE 200    // it comes back at one part in this many of the time

static int threads[MOST_THREADS], thread_count;
static struct { int thread, wchan; } open_wchans[MOST_THREADS];
int has_callbacks;

static int64_t now_us(void) { return nanoseconds(CLOCK_MONOTONIC) / 1000; }

static int open_task_file(int thread, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", thread, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static int file_has(int file, const char *text) {
    char content[48] = "";
    return pread(file, content, sizeof content - 1, 0) > 0 && strstr(content, text);
}

// Whether a file of /proc/self/task/THREAD has this text near its start.
static int task_file_has(int thread, const char *name, const char *text) {
    int file = open_task_file(thread, name), has = file >= 0 && file_has(file, text);
    if (file >= 0) close(file);
    return has;
}

// Opening wchan at a wait would cost three times as much as reading it, so the first thread in each slot has it kept
// open. It is never closed, since the program may have closed it and given the number to a file of its own.
static void fill_slot(int slot, int thread) {
    int none = 0;
    if (__atomic_compare_exchange_n(&open_wchans[slot].thread, &none, thread, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        STORE(&open_wchans[slot].wchan, open_task_file(thread, "wchan"));
    STORE(&threads[slot], thread);
}

static int is_in_poll(int slot, int thread) {
    int wchan = LOAD(&open_wchans[slot].thread) == thread ? LOAD(&open_wchans[slot].wchan) : 0;
    return (wchan > 0 && file_has(wchan, "poll")) || task_file_has(thread, "wchan", "poll");
}

int find_event_threads(void) {
    int count = 0;
    DIR *all = opendir("/proc/self/task");
    for (struct dirent *each; all && count < MOST_THREADS && (each = readdir(all));)
        if (task_file_has(atoi(each->d_name), "comm", "cuda-EvtHandlr")) fill_slot(count++, atoi(each->d_name));
    if (all) closedir(all);
    STORE(&thread_count, count);
    return count;
}

static int64_t spent_us(void) {
    int64_t spent = 0;
    for (int i = LOAD(&thread_count); i--;)
        spent += nanoseconds(~(unsigned)LOAD(&threads[i]) << 3 | 6);  // a thread's clock, as glibc makes it
    return spent / 1000;
}

// Idle, it sleeps in poll. With a fault in hand it runs, or sleeps on a futex, for long on a busy GPU.
static int is_occupied(void) {
    for (int i = LOAD(&thread_count); i--;) {
        int thread = LOAD(&threads[i]);
        if (is_in_poll(i, thread)) continue;
        if (task_file_has(thread, "wchan", "futex") || task_file_has(thread, "stat", ") R ") ||
            task_file_has(thread, "stat", ") D "))
            return 1;
    }
    return 0;
}

// Without wchan, or with a 0 in it, a sleep on a futex looks like idleness. The names of waits have an underscore.
int hides_event_waits(void) {
    for (int i = LOAD(&thread_count); i--;)
        if (!task_file_has(LOAD(&threads[i]), "wchan", "_")) return 1;
    return 0;
}

EventThread event_thread(void) { return (EventThread){is_occupied(), spent_us()}; }

// When it was last seen to have run. Calling this often keeps an old wake from passing for a new one.
static int64_t last_wake(void) {
    static int64_t last_spent, seen_at;
    int64_t spent = spent_us();
    if (__atomic_exchange_n(&last_spent, spent, __ATOMIC_RELAXED) != spent) STORE(&seen_at, now_us());
    return LOAD(&seen_at);
}

// Gives the microseconds until the next sample. A wait that ends between a wake and the sample that finds it is held,
// so samples come close together when an idle thread is due to wake.
int64_t sample_event_thread(void) {
    static int64_t due;
    int64_t woke = last_wake(), now = now_us();
    if (now > due + CLOSE_FOR_US) due = woke + TICK_US;
    if (now > due + CLOSE_FOR_US || now < due - SAMPLE_US) return SAMPLE_US;
    return now < due - CLOSE_SAMPLE_US ? due - now : CLOSE_SAMPLE_US;
}

static int stays_at_work(void) {
    int64_t began = now_us(), last_idle = began;
    for (int64_t now = began; now < last_idle + AT_WORK_US; now = now_us()) {
        if (!is_occupied()) last_idle = now;
        if (last_idle > began + SECOND_WAKE_US) return 0;
        usleep(100);
    }
    return 1;
}

static void wait_for_dump_or_quiet(void) {
    int64_t last_work = now_us(), limit = last_work + (LOAD(&has_callbacks) ? LIMIT_WITH_CALLBACKS_US : LIMIT_US);
    for (EventThread before = event_thread(), now; !was_dumped() && !LOAD(&header->error); before = now) {
        if (now_us() > limit || now_us() > last_work + QUIET_MS * 1000) return;
        usleep(10000);
        now = event_thread();
        if (has_worked(before, now) || now.is_occupied) last_work = now_us();
    }
}

// For a wait that has just succeeded. Gives whether the thread was hard at work, and so may have met a fault.
int hold_while_fault_in_hand(void) {
    static __thread int64_t last_wait;
    static int64_t repaid_at;  // when the budget will be whole again
    int64_t began = now_us(), since_wait = began - last_wait;
    last_wait = began;
    if (since_wait < STALL_US || LOAD(&repaid_at) - began > (int64_t)BUDGET_US * BUDGET_SHARE) return 0;
    int saved = errno, is_at_work = 0;
    if (is_occupied() || began - last_wake() < FIRST_WAKE_US) {
        if ((is_at_work = stays_at_work())) wait_for_dump_or_quiet();
        int64_t owed_from = LOAD(&repaid_at) > began ? LOAD(&repaid_at) : began;
        STORE(&repaid_at, owed_from + (now_us() - began) * BUDGET_SHARE);
    }
    errno = saved;
    return is_at_work;
}
