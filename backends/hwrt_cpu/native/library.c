// The functions that Python calls. A whole program runs in one call, so it runs without the GIL.
#include <stdlib.h>
#include <string.h>
#ifdef HWRT_AVXVNNI
#include <cpuid.h>
#endif
#if defined(HWRT_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernel.h"
#include "panels.h"

#define EXPORT __attribute__((visibility("default")))

extern const NamedKernel kernels_scalar[], kernels_avx2[], kernels_avxvnni[], kernels_avx512bw[],
    kernels_avx512[], kernels_neon[];

// Temporaries are kept for the next run, up to this size each.
enum { KEPT_BYTES = 8 << 20 };

#ifdef HWRT_SANITIZE
static const bool EXACT_TEMPORARIES = true;  // so that the sanitizer sees where each ends
#else
static const bool EXACT_TEMPORARIES = false;
#endif

static void drop_temporary(Context *context, int index) {
    free(context->temporaries[index].data);
    context->temporaries[index].data = NULL;
    context->temporaries[index].size = 0;
}

void *temporary(Context *context, int64_t bytes) {
    const int index = context->temporaries_used++;
    const size_t size = (size_t)round_up(max(bytes, 1), ALIGNMENT);
    if (index < MAX_TEMPORARIES && (EXACT_TEMPORARIES || size > context->temporaries[index].size)) {
        drop_temporary(context, index);
        context->temporaries[index].data = aligned_alloc(ALIGNMENT, size);
        if (context->temporaries[index].data) context->temporaries[index].size = size;
    }
    if (index < MAX_TEMPORARIES && context->temporaries[index].data) return context->temporaries[index].data;
    context->fault = (Fault){.kind = OUT_OF_MEMORY, .value = bytes};
    return NULL;
}

bool in_range(Context *context, int64_t index, int64_t limit) {
    if (index >= 0 && index < limit) return true;
    context->fault = (Fault){.kind = INDEX_OUT_OF_RANGE, .value = index, .limit = limit};
    return false;
}

// The kernels for an instruction set, or NULL if it was not compiled or this processor lacks it.
EXPORT const NamedKernel *hwrt_kernels(const char *isa) {
    if (!strcmp(isa, "scalar")) return kernels_scalar;
#ifdef HWRT_AVX2
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(isa, "avx2") && avx2) return kernels_avx2;
#endif
#ifdef HWRT_AVXVNNI
    unsigned features, unused;  // Not every compiler that builds this path can ask for it by name.
    if (!strcmp(isa, "avxvnni") && avx2 && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) &&
        features & 1 << 4)
        return kernels_avxvnni;
#endif
#ifdef HWRT_AVX512
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    if (!strcmp(isa, "avx512bw") && avx512) return kernels_avx512bw;
    if (!strcmp(isa, "avx512") && avx512 && __builtin_cpu_supports("avx512vnni")) return kernels_avx512;
#endif
#if defined(HWRT_NEON) && defined(__linux__)
    if (!strcmp(isa, "neon") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return kernels_neon;
#elif defined(HWRT_NEON) && defined(__ARM_FEATURE_DOTPROD)  // The compiler knows, as it does on macOS.
    if (!strcmp(isa, "neon")) return kernels_neon;
#endif
    return NULL;
}

// The index of a brick's kernel, which is the same for every instruction set, or -1.
EXPORT int hwrt_find_kernel(const char *brick) {
    for (int index = 0; kernels_scalar[index].brick; index++)
        if (!strcmp(kernels_scalar[index].brick, brick)) return index;
    return -1;
}

EXPORT Context *hwrt_open(int threads) {
    Context *context = calloc(1, sizeof *context);
    if (context && (context->pool = pool_open(threads))) return context;
    free(context);
    return NULL;
}

EXPORT void hwrt_close(Context *context) {
    pool_close(context->pool);
    for (int index = 0; index < MAX_TEMPORARIES; index++) drop_temporary(context, index);
    free(context);
}

static Tensor resolve(const Run *run, const Operand *operand) {
    const Slot *slot = &run->slots[operand->slot];
    char *data = *(char *const *)(slot->array + run->address_field);
    Tensor tensor = {data + operand->offset, operand->dtype, slot->packed, operand->rank, .size = 1};
    memcpy(tensor.shape, operand->shape, sizeof tensor.shape);
    if (operand->axis >= 0) tensor.shape[0] = max(0, min(run->rows[operand->axis], tensor.shape[0]));
    for (int axis = 0; axis < tensor.rank; axis++) tensor.size *= tensor.shape[axis];
    return tensor;
}

// Runs steps until the end, a fault or an interrupt. Returns the kind of the fault, or zero for none.
EXPORT int hwrt_run(Run *run) {
    Context *context = run->context;
    context->fault = (Fault){0};
    if (run->ends) run->ends[0] = now_ns();
    while (run->next < run->count && !context->fault.kind) {
        const int64_t index = run->next++;
        const Step *step = &run->steps[index];
        Tensor operands[MAX_OPERANDS];
        for (int i = 0; i < step->count; i++) operands[i] = resolve(run, &step->operands[i]);
        context->temporaries_used = 0;
        run->kernels[step->kernel].run(context, operands, &step->options);
        context->fault.step = index;
        if (run->ends) run->ends[index + 1] = now_ns();
        if (run->interrupt && __atomic_load_n(run->interrupt, __ATOMIC_RELAXED)) break;
    }
    for (int index = 0; index < MAX_TEMPORARIES; index++)
        if (context->temporaries[index].size > KEPT_BYTES) drop_temporary(context, index);
    run->fault = context->fault;
    return (int)run->fault.kind;
}

// Packs or unpacks, in place, `panels` panels of a matrix. `spare` has room for one.
EXPORT void hwrt_repack(char *data, int dtype, int64_t panels, int64_t columns, int pack, char *spare) {
    const int64_t row_bytes = bytes_of(dtype, columns);
    for (char *panel = data; panels--; panel += LANES * row_bytes) {
        memcpy(spare, panel, (size_t)(LANES * row_bytes));
        for (int lane = 0; lane < LANES; lane++) {
            if (pack)
                pack_row(dtype, panel, lane, 0, columns, spare + lane * row_bytes);
            else
                unpack_row(dtype, spare, lane, 0, columns, panel + lane * row_bytes);
        }
    }
}
