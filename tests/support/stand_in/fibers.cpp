// Runs a block with a fiber for each thread.
//
// A warp runs until all of it is at the block's barrier, and only then does the next start. A lane runs
// until its warp's next exchange. So a missing barrier of either kind shows as a wrong value, in one of the
// two orders at least.
#include "fibers.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include "cuda_language.h"
//
#include "../../../backends/hwrt_cuda/kernels/prelude.cuh"

Index threadIdx, blockIdx, blockDim, gridDim;
unsigned long long gpu_clock;

// The build gathers all the kernels' shared memory in one section, and the linker marks its ends.
extern char __start_shared_memory[], __stop_shared_memory[];

// Saves this side's registers on its stack and its stack in `from`, and goes on where `to` left off.
extern "C" void switch_stacks(void **from, void *to);
asm(R"(
    .text
    .hidden switch_stacks
    .globl switch_stacks
switch_stacks:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    pop %rax
    jmp *%rax
)");

namespace {

enum State { READY, AT_WARP, AT_BLOCK, DONE };
enum { MOST_THREADS = 1024, STACK_BYTES = (64 << 10) + 320, SAVED_REGISTERS = 6 };
enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };

struct Fiber {
    void *stack;
    State state;
    unsigned exchanges;
} fibers[MOST_THREADS];

void *scheduler;
void (*kernel_now)(Step);
const Step *step_now;
bool backwards_now;
unsigned offered[2][WARP];  // Two sets, since a lane may offer again before another has taken.

thread_local sigjmp_buf *escape;
struct sigaction usual[NSIG];

unsigned in_order(unsigned turn, unsigned count) { return backwards_now ? count - 1 - turn : turn; }

void pause_as(State state) {
    fibers[threadIdx.x].state = state;
    switch_stacks(&fibers[threadIdx.x].stack, scheduler);
}

void fiber_main() {
    kernel_now(*step_now);
    pause_as(DONE);
}

// Returns the state that the whole warp ends in, or READY if its lanes have parted at an exchange.
State run_warp(unsigned turn) {
    const unsigned first = in_order(turn, blockDim.x / WARP) * WARP;
    for (;;) {
        int counts[4] = {};
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx.x = first + in_order(lane, WARP);
            Fiber &fiber = fibers[threadIdx.x];
            if (fiber.state != DONE) switch_stacks(&scheduler, fiber.stack);
            counts[fiber.state]++;
        }
        if (counts[AT_WARP] != WARP)
            return counts[DONE] == WARP ? DONE : counts[AT_BLOCK] == WARP ? AT_BLOCK : READY;
    }
}

bool run_block() {
    static char *stacks = (char *)mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (unsigned thread = 0; thread < blockDim.x; thread++) {
        void **entry = (void **)(stacks + (thread + 1) * STACK_BYTES) - 2;
        *entry = (void *)fiber_main;
        fibers[thread] = {entry - SAVED_REGISTERS, READY, 0};
    }
    for (;;) {
        const State state = run_warp(0);
        for (unsigned turn = 1; turn < blockDim.x / WARP; turn++)
            if (run_warp(turn) != state) return false;
        if (state != AT_BLOCK) return state == DONE;
    }
}

void on_fault(int signal) {
    if (escape) siglongjmp(*escape, signal == SIGILL ? MISALIGNED_ADDRESS : ILLEGAL_ADDRESS);
    sigaction(signal, &usual[signal], nullptr);  // Another thread's fault, which now happens again.
}

}  // namespace

void __syncthreads() { pause_as(AT_BLOCK); }

unsigned exchange_in_warp(unsigned value, int lane) {
    unsigned *values = offered[fibers[threadIdx.x].exchanges++ % 2];
    values[threadIdx.x % WARP] = value;
    pause_as(AT_WARP);
    return values[lane];
}

const unsigned long ARGUMENT_BYTES = sizeof(Step);

int run_grid(void *kernel, const void *argument, unsigned blocks, unsigned threads, bool backwards) {
    struct sigaction action = {};
    action.sa_handler = on_fault;
    const int signals[] = {SIGSEGV, SIGBUS, SIGILL};
    for (int signal : signals) sigaction(signal, &action, &usual[signal]);
    kernel_now = (void (*)(Step))kernel, step_now = (const Step *)argument;
    gridDim.x = blocks, blockDim.x = threads, backwards_now = backwards;
    memset(__start_shared_memory, 0xFF, __stop_shared_memory - __start_shared_memory);

    sigjmp_buf here;
    volatile int error = sigsetjmp(here, 1);
    escape = &here;
    for (unsigned turn = 0; !error && turn < blocks; turn++) {
        blockIdx.x = in_order(turn, blocks);
        if (!run_block()) error = LAUNCH_FAILED;
    }
    escape = nullptr;
    for (int signal : signals) sigaction(signal, &usual[signal], nullptr);
    return error;
}
