// The emulator's side: it loads the library that its argument names, and serves requests from stdin.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { RESERVE, RELEASE, WRITE, READ, CALL };

// Every exported function takes integers and pointers only, and ignores the registers that it does not need.
typedef int64_t Function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

static void receive(void *to, int64_t size) {
    if (fread(to, 1, size, stdin) != (size_t)size) exit(0);
}

static void reply(const void *from, int64_t size) {
    fwrite(from, 1, size, stdout);
    fflush(stdout);
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    for (const int64_t page = sysconf(_SC_PAGESIZE);;) {
        int64_t request[3], result, given[6];
        receive(request, sizeof request);
        char *const at = (char *)request[1];
        const int64_t size = request[2], whole = (size + page - 1) / page * page;
        switch (request[0]) {
        case RESERVE: {  // The memory ends at a page that may not be touched.
            char *start =
                mmap(NULL, whole + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            mprotect(start + whole, page, PROT_NONE);
            result = (int64_t)(start + whole - size);
            reply(&result, sizeof result);
            break;
        }
        case RELEASE: munmap(at + size - whole, whole + page); break;
        case WRITE: receive(at, size); break;
        case READ: reply(at, size); break;
        case CALL:
            receive(given, sizeof given);
            result =
                ((Function *)dlsym(library, at))(given[0], given[1], given[2], given[3], given[4], given[5]);
            reply(&result, sizeof result);
        }
    }
}
