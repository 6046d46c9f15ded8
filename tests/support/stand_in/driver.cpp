// The functions of libcuda.so.1 that the backend calls, as strict as the real ones or stricter.
//
// Tests steer it through named numbers: the settings below, "fail NAME" and "fail_once NAME" (an error
// code for a function), and "NAME" (how often it was called).
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "fibers.h"

namespace {

using namespace std::chrono_literals;

enum {
    SUCCESS,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT,
    NO_BINARY = 209,
    NOT_FOUND = 500,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900
};

std::map<std::string, int64_t> numbers = {
    {"version", 13000},
    {"gpus", 1},
    {"architecture", 90},
    {"multiprocessors", 2},
    {"memory", 8LL << 30},
    {"pools", 1},
    {"backwards", 0},     // whether blocks and threads run from the last to
                          // the first
    {"tick", 0},          // if set, the GPU's clock moves only by these nanoseconds a launch
    {"broken_tiles", 0},  // whether the tensor core kernels do nothing
    {"sticky", 0},        // the error that every call now gives
    {"live", 0},          // allocations and handles that have not been released
    {"used", 0},          // bytes in use
    {"pooled", 0},        // bytes that are freed, but that the pool has kept
};

typedef std::vector<std::function<int()>> Work;

struct Stream {
    Work pending, *capture = nullptr;
};

struct Event {
    Stream *stream;
};

struct Function {
    void *address;
    unsigned most_threads;
    bool uses_tiles;
};

// For each kernel of a cubin, the most threads that its blocks may have.
typedef std::map<std::string, unsigned> Module;

struct Pool {
    bool keeps;
    int64_t lent;  // bytes
};

struct Allocation {
    size_t size;
    bool pinned;
    Pool *pool;
};

std::mutex one_call_at_a_time;
thread_local bool has_context, is_capturing;
std::map<char *, Allocation> allocations;
std::map<std::string, Function> functions;
std::map<Stream *, bool> streams;

size_t whole_pages(size_t size) { return (size + 4095) / 4096 * 4096; }
char *page_of(char *address) { return (char *)((uintptr_t)address / 4096 * 4096); }

// The GPU's memory can be reached only while its work runs, so the host faults if it touches any.
void open_memory(bool open) {
    for (auto &[address, allocation] : allocations)
        if (!allocation.pinned)
            mprotect(page_of(address), whole_pages(allocation.size),
                     open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

int finish(Stream *stream) {
    if (stream->pending.empty()) return numbers["sticky"];
    open_memory(true);
    for (auto &work : stream->pending)
        if (!numbers["sticky"]) numbers["sticky"] = work();
    stream->pending.clear();
    open_memory(false);
    return numbers["sticky"];
}

int enqueue(Stream *stream, std::function<int()> work) {
    if (!streams.count(stream)) return INVALID_VALUE;
    (stream->capture ? *stream->capture : stream->pending).push_back(work);
    return SUCCESS;
}

int allocate(char **address, size_t size, bool pinned, Pool *pool = nullptr) {
    if (!size) return INVALID_VALUE;
    if (!pinned && numbers["used"] + numbers["pooled"] + (int64_t)size > numbers["memory"])
        return OUT_OF_MEMORY;
    char *start = (char *)mmap(nullptr, whole_pages(size) + 8192, PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) +
                  4096;
    mprotect(start, whole_pages(size), PROT_READ | PROT_WRITE);
    *address = start + (whole_pages(size) - size) / 16 * 16;
    if (size < 16 << 20) memset(*address, 0xFF, size);
    if (!pinned) mprotect(start, whole_pages(size), PROT_NONE);
    allocations[*address] = {size, pinned, pool};
    if (pool) pool->lent += size;
    numbers["live"]++, numbers["used"] += pinned ? 0 : size;
    return SUCCESS;
}

int release(char *address) {
    if (!allocations.count(address)) return INVALID_VALUE;
    const Allocation gone = allocations[address];
    allocations.erase(address);
    munmap(page_of(address) - 4096, whole_pages(gone.size) + 8192);
    numbers["live"]--, numbers["used"] -= gone.pinned ? 0 : gone.size;
    if (gone.pool) gone.pool->lent -= gone.size, numbers["pooled"] += gone.size;
    return SUCCESS;
}

bool is_inside(const char *address, size_t size, bool pinned) {
    auto next = allocations.upper_bound((char *)address);
    if (next == allocations.begin()) return false;
    const auto &[start, allocation] = *--next;
    return allocation.pinned == pinned && address + size <= start + allocation.size;
}

// Whole pages of zeros are dropped rather than written, so a huge tensor costs only what a test touches.
void fill(char *start, unsigned char value, size_t size) {
    char *first = page_of(start + 4095), *last = page_of(start + size);
    if (value || first >= last) return (void)memset(start, value, size);
    memset(start, 0, first - start);
    madvise(first, last - first, MADV_DONTNEED);
    memset(last, 0, start + size - last);
}

int copy(char *to, const char *from, size_t size, bool to_host, Stream *stream) {
    if (!is_inside(to, size, to_host) || !is_inside(from, size, !to_host)) return INVALID_VALUE;
    return enqueue(stream, [=] { return memcpy(to, from, size), 0; });
}

// A kernel's section ".nv.info.NAME" is a list of records: a format, an attribute, and a value or a length.
Module read_module(const char *image) {
    enum { WITH_LENGTH = 4, MOST_THREADS = 5 };
    const std::string prefix = ".nv.info.";
    const Elf64_Ehdr &header = *(const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header.e_shoff);
    Module module;
    for (const Elf64_Shdr *section = sections; section < sections + header.e_shnum; section++) {
        const std::string name = image + sections[header.e_shstrndx].sh_offset + section->sh_name;
        if (name.rfind(prefix, 0)) continue;
        const char *record = image + section->sh_offset, *end = record + section->sh_size;
        for (; record < end; record += 4 + (record[0] == WITH_LENGTH ? *(const uint16_t *)(record + 2) : 0))
            if (record[1] == MOST_THREADS)
                module[name.substr(prefix.size())] = *(const unsigned *)(record + 4);
    }
    return module;
}

template <class T>
int create(T **handle, T value) {
    return *handle = new T(value), numbers["live"]++, SUCCESS;
}

template <class T>
int destroy(T *handle) {
    return delete handle, numbers["live"]--, SUCCESS;
}

enum Needs { NOTHING, CONTEXT, NO_CAPTURE };

int admit(const std::string &name, Needs needs) {
    numbers[name]++;
    if (const int64_t error = numbers["fail " + name] | numbers["fail_once " + name]) {
        numbers["fail_once " + name] = 0;
        if (error >= 700 && error < 720) numbers["sticky"] = error;
        return error;
    }
    if (needs == NOTHING) return SUCCESS;
    return !has_context                          ? INVALID_CONTEXT
           : needs == NO_CAPTURE && is_capturing ? CAPTURE_UNSUPPORTED
                                                 : numbers["sticky"];
}

}  // namespace

#define API(name, needs, parameters, ...)                        \
    extern "C" int name parameters {                             \
        std::lock_guard<std::mutex> lock(one_call_at_a_time);    \
        if (const int error = admit(#name, needs)) return error; \
        __VA_ARGS__;                                             \
        return SUCCESS;                                          \
    }

// clang-format off
API(cuInit, NOTHING, (unsigned), if (!numbers["gpus"]) return NO_DEVICE)
API(cuDriverGetVersion, NOTHING, (int *version), *version = numbers["version"])
API(cuGetExportTable, NOTHING, (), return NOT_SUPPORTED)
API(cuDeviceGetCount, NOTHING, (int *count), *count = numbers["gpus"])
API(cuDeviceGet, NOTHING, (int *device, int ordinal), *device = ordinal)
API(cuDeviceGetName, NOTHING, (char *name, int size, int), snprintf(name, size, "Stand-in for a GPU"))
API(cuDeviceGetPCIBusId, NOTHING, (char *id, int size, int device), snprintf(id, size, "0000:%02x:00.0", device))
API(cuDeviceTotalMem, NOTHING, (size_t *bytes, int), *bytes = numbers["memory"])
API(cuDeviceGetAttribute, NOTHING, (int *value, int attribute, int),
    switch (attribute) {
    case 13: *value = 1000000; break;  // the clock, in kHz
    case 16: *value = numbers["multiprocessors"]; break;
    case 36: *value = 500000; break;   // the memory's clock
    case 37: *value = 256; break;      // the memory's bus, in bits
    case 75: *value = numbers["architecture"] / 10; break;
    case 76: *value = numbers["architecture"] % 10; break;
    case 115: *value = numbers["pools"]; break;
    default: return INVALID_VALUE;
    })

API(cuDevicePrimaryCtxRetain, NOTHING, (void **context, int), *context = &numbers; numbers["contexts"]++)
API(cuDevicePrimaryCtxRelease, NOTHING, (int), numbers["contexts"]--)
API(cuCtxSetCurrent, NOTHING, (void *context), has_context = context)
API(cuThreadExchangeStreamCaptureMode, NOTHING, (int *mode), *mode = 0)
API(cuCtxRecordEvent, NO_CAPTURE, (void *, Event *event), for (auto &each : streams) finish(event->stream = each.first))

API(cuStreamCreate, NO_CAPTURE, (Stream **stream, unsigned flags), if (flags != 1) return INVALID_VALUE; create(stream, {}); streams[*stream])
API(cuStreamDestroy, NO_CAPTURE, (Stream *stream), finish(stream); streams.erase(stream); destroy(stream))
// An event without the blocking flag would spin a core.
API(cuEventCreate, NO_CAPTURE, (Event **event, unsigned flags), return flags & 1 ? create(event, {}) : INVALID_VALUE)
API(cuEventDestroy, NO_CAPTURE, (Event *event), destroy(event))
API(cuEventRecord, NO_CAPTURE, (Event *event, Stream *stream), event->stream = stream)
API(cuEventSynchronize, NO_CAPTURE, (Event *event), return finish(event->stream))

API(cuMemGetInfo, CONTEXT, (size_t *free, size_t *total), *total = numbers["memory"]; *free = *total - numbers["used"] - numbers["pooled"])
API(cuMemAlloc, NO_CAPTURE, (char **address, size_t size), return allocate(address, size, false))
API(cuMemFree, NO_CAPTURE, (char *address), for (auto &each : streams) finish(each.first); return release(address))
API(cuMemHostAlloc, NO_CAPTURE, (char **address, size_t size, unsigned), return allocate(address, size, true))
API(cuMemFreeHost, NO_CAPTURE, (char *address), return release(address))
API(cuMemPoolCreate, NO_CAPTURE, (Pool **pool, const int *properties), return properties[0] == 1 && properties[2] == 1 ? create(pool, {}) : INVALID_VALUE)
API(cuMemPoolDestroy, NO_CAPTURE, (Pool *pool), numbers["pooled"] = 0;
    for (auto &each : allocations) if (each.second.pool == pool) each.second.pool = nullptr;
    destroy(pool))
API(cuMemPoolSetAttribute, CONTEXT, (Pool *pool, int attribute, uint64_t *value), pool->keeps = attribute == 4 && *value)
API(cuMemPoolGetAttribute, CONTEXT, (Pool *pool, int attribute, uint64_t *reserved), if (attribute != 5) return INVALID_VALUE; *reserved = pool->lent + numbers["pooled"])
API(cuMemPoolTrimTo, NO_CAPTURE, (Pool *, size_t), numbers["pooled"] = 0)
// The pool is as fragmented as can be: what it has kept fits nothing.
API(cuMemAllocFromPoolAsync, NO_CAPTURE, (char **address, size_t size, Pool *pool, Stream *), return pool->keeps ? allocate(address, size, false, pool) : INVALID_VALUE)
API(cuMemFreeAsync, NO_CAPTURE, (char *address, Stream *stream), return enqueue(stream, [=] { return release(address); }))
API(cuMemcpyHtoDAsync, CONTEXT, (char *to, const char *from, size_t size, Stream *stream), return copy(to, from, size, false, stream))
API(cuMemcpyDtoHAsync, CONTEXT, (char *to, const char *from, size_t size, Stream *stream), return copy(to, from, size, true, stream))
API(cuMemsetD8Async, CONTEXT, (char *to, unsigned char value, size_t size, Stream *stream),
    return is_inside(to, size, false) ? enqueue(stream, [=] { return fill(to, value, size), 0; }) : INVALID_VALUE)

// A module is NVRTC's real cubin. Its kernels run from this library, which was built from the same sources.
API(cuModuleLoadData, NO_CAPTURE, (Module **module, const Elf64_Ehdr *image),
    if (memcmp(image->e_ident, ELFMAG, SELFMAG) || image->e_machine != EM_CUDA) return INVALID_IMAGE;
    if ((image->e_flags >> 8 & 0xFF) != numbers["architecture"]) return NO_BINARY;
    create(module, read_module((const char *)image)))
API(cuModuleUnload, NO_CAPTURE, (Module *module), destroy(module))
API(cuModuleGetFunction, NO_CAPTURE, (Function **function, Module *module, const char *name),
    void *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (!address || !module->count(name)) return NOT_FOUND;
    *function = &(functions[name] = {address, module->at(name), strstr(name, "tiles") != nullptr}))
API(cuLaunchKernel, CONTEXT, (Function *function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                              unsigned shared, Stream *stream, char **parameters, void **),
    if (!blocks || blocks >> 31 || !threads || threads > function->most_threads || threads % 32 || y * z * ty * tz != 1 || shared) return INVALID_VALUE;
    const std::vector<char> argument(parameters[0], parameters[0] + ARGUMENT_BYTES);
    return enqueue(stream, [=] {
        gpu_clock = numbers["tick"] ? gpu_clock + numbers["tick"] : std::chrono::steady_clock::now().time_since_epoch() / 1ns;
        return function->uses_tiles && numbers["broken_tiles"] ? 0 : run_grid(function->address, argument.data(), blocks, threads, numbers["backwards"]);
    }))

API(cuStreamBeginCapture, NO_CAPTURE, (Stream *stream, int mode), if (mode != 1) return INVALID_VALUE; is_capturing = true; create(&stream->capture, {}))
API(cuStreamEndCapture, CONTEXT, (Stream *stream, Work **graph), is_capturing = false; *graph = stream->capture; stream->capture = nullptr)
API(cuGraphInstantiateWithFlags, NO_CAPTURE, (Work **executable, Work *graph, uint64_t), create(executable, *graph))
API(cuGraphDestroy, NO_CAPTURE, (Work *graph), destroy(graph))
API(cuGraphExecDestroy, NO_CAPTURE, (Work *executable), destroy(executable))
API(cuGraphLaunch, NO_CAPTURE, (Work *executable, Stream *stream), for (auto &work : *executable) enqueue(stream, work))
// clang-format on

// The bindings find every function through this one, by its name without a version.
extern "C" int cuGetProcAddress_v2(const char *name, void **function, int, uint64_t, int *status) {
    const bool renamed = !strcmp(name, "cuGraphInstantiate");
    *function =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), renamed ? "cuGraphInstantiateWithFlags" : name);
    if (status) *status = !*function;
    return SUCCESS;
}

extern "C" int64_t stand_in_get(const char *key) {
    std::lock_guard<std::mutex> lock(one_call_at_a_time);
    return numbers[key];
}

extern "C" void stand_in_set(const char *key, int64_t value) {
    std::lock_guard<std::mutex> lock(one_call_at_a_time);
    numbers[key] = value;
}
