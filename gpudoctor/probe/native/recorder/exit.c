// The closing synchronize of a program that is not Python, which finds a fault that no call has reported yet.
// In Python, closing.py does this, and works without the recorder.
#include "recorder.h"

#define EXIT_LIMIT_S 10
#define BLIND_QUIET_MS 1500  // the driver takes 0.6 s over a fault on a busy H100

static void *exiting_context;  // that of the thread that exits

// A context's handle must not be used once it is destroyed, so none is remembered. Only the current one and the active
// primary ones are sure to be valid.
static void synchronize_all(void) {
    if (exiting_context && !driver.cuCtxSetCurrent(exiting_context)) after_wait(driver.cuCtxSynchronize());
    int count = 0, is_active;
    driver.cuDeviceGetCount(&count);
    for (int device = 0; device < count && !LOAD(&header->error); device++) {
        void *primary;
        if (driver.cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &is_active) || !is_active ||
            driver.cuDevicePrimaryCtxRetain(&primary, device))
            continue;
        if (!driver.cuCtxSetCurrent(primary)) after_wait(driver.cuCtxSynchronize());
        driver.cuDevicePrimaryCtxRelease_v2(device);
    }
}

// With a dump armed, a synchronize after a stray store can succeed while the driver has the fault in hand.
// So it is repeated until the driver's event thread has slept for a while.
static void *check_last_work(void *unused) {
    synchronize_all();
    if (!is_dump_armed() || !find_event_threads()) return unused;
    EventThread before = event_thread(), now;
    for (int64_t last_work = now_ms(); !LOAD(&header->error); before = now) {
        if (now_ms() > last_work + (hides_event_waits() ? BLIND_QUIET_MS : QUIET_MS)) break;
        usleep(10000);
        synchronize_all();
        now = event_thread();
        if (has_worked(before, now) || now.is_occupied) last_work = now_ms();
    }
    return unused;
}

// The thread is for the limit: a kernel may never end.
void check_at_exit(void) {
    pthread_t thread;
    struct timespec deadline = {.tv_sec = time(NULL) + EXIT_LIMIT_S};
    if (header && !LOAD(&header->error) && !is_python_exiting() && !driver.cuCtxGetCurrent(&exiting_context) &&
        start_thread(&thread, check_last_work))
        pthread_timedjoin_np(thread, NULL, &deadline);
}
