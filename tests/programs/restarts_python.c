// Embeds Python, and starts it anew for each piece of code: `restarts_python LIBPYTHON CODE...`. Prints its own pid.
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

int main(int count, char **arguments) {
    void *python = dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL);
    if (!python) return 2;
    void (*start)(void) = dlsym(python, "Py_Initialize"), (*end)(void) = dlsym(python, "Py_Finalize");
    int (*run)(const char *, void *) = dlsym(python, "PyRun_SimpleStringFlags");
    for (int i = 2; i < count; i++) {
        start();
        if (run(arguments[i], NULL)) return 1;
        end();
    }
    printf("%d\n", getpid());
}
