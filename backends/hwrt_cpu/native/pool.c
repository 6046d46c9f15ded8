// Each thread gets a contiguous share of the tasks, so it streams through memory, and when that is
// done it steals from the far end of the others' shares. The caller waits for tasks, never for
// threads: a helper that is asleep or has lost its core costs only its help.
#define _POSIX_C_SOURCE 200809L

#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Long enough to bridge the gap between two tokens, after which an idle helper sleeps.
enum { SPIN_NS = 2000000, SPINS_PER_YIELD = 256, CACHE_LINE = 128, MOST_TASKS = 1 << 30 };

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t share;  // the next task in the low half, the end in the high
    Pool *pool;
    pthread_t handle;
} Member;

struct Pool {
    // Written before the shares are, and read only by a thread that holds one of their tasks.
    Task *task;
    void *context;
    int64_t count, grain;

    int threads;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    _Alignas(CACHE_LINE) _Atomic int64_t unfinished;
    _Alignas(CACHE_LINE) _Atomic uint64_t round;
    _Atomic int sleepers;
    _Atomic bool closing;
    Member members[];
};

static void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// Takes the first or the last task of a share. Returns -1 if it is empty.
static int64_t claim(Member *member, bool first) {
    uint64_t share = atomic_load(&member->share);
    for (;;) {
        const uint32_t next = (uint32_t)share, end = (uint32_t)(share >> 32);
        if (next >= end) return -1;
        const uint64_t rest = first ? share + 1 : share - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&member->share, &share, rest)) return first ? next : end - 1;
    }
}

static void work(Pool *pool, int self, int threads) {
    int64_t done = 0;
    for (int turn = 0; turn < threads; turn++) {
        Member *owner = &pool->members[(self + turn) % threads];
        for (int64_t index; (index = claim(owner, turn == 0)) >= 0; done++) {
            const int64_t begin = index * pool->grain, end = begin + pool->grain;
            pool->task(pool->context, begin, end < pool->count ? end : pool->count, self);
        }
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void await_round(Pool *pool, uint64_t seen) {
    const int64_t give_up = now_ns() + SPIN_NS;
    for (unsigned spins = 1; spins % SPINS_PER_YIELD || now_ns() < give_up; spins++) {
        if (atomic_load(&pool->round) != seen) return;
        relax(spins);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->round) == seen) pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void start_round(Pool *pool) {
    atomic_fetch_add(&pool->round, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *help(void *argument) {
    Member *member = argument;
    Pool *pool = member->pool;
    for (uint64_t seen = 0;;) {
        await_round(pool, seen);
        seen = atomic_load(&pool->round);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, (int)(member - pool->members), pool->threads);
    }
}

Pool *pool_open(int threads) {
    const size_t size = sizeof(Pool) + (size_t)threads * sizeof(Member);
    Pool *pool = aligned_alloc(CACHE_LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Member *member = &pool->members[pool->threads];
        member->pool = pool;
        if (pthread_create(&member->handle, NULL, help, member)) break;
    }
    return pool;
}

void pool_close(Pool *pool) {
    atomic_store(&pool->closing, true);
    start_round(pool);
    for (int thread = 1; thread < pool->threads; thread++) pthread_join(pool->members[thread].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int pool_threads(const Pool *pool) { return pool->threads; }

void parallel_for(Pool *pool, int64_t count, int64_t grain, Task *task, void *context) {
    if (count <= 0) return;
    if (grain <= count / MOST_TASKS) grain = count / MOST_TASKS + 1;
    if (count <= grain || pool->threads == 1) {
        task(context, 0, count, 0);
        return;
    }
    const uint64_t tasks = (uint64_t)((count + grain - 1) / grain), threads = (uint64_t)pool->threads;
    pool->task = task, pool->context = context, pool->count = count, pool->grain = grain;
    atomic_store(&pool->unfinished, (int64_t)tasks);
    for (uint64_t thread = 0; thread < threads; thread++) {
        const uint64_t next = tasks * thread / threads, end = tasks * (thread + 1) / threads;
        atomic_store_explicit(&pool->members[thread].share, end << 32 | next, memory_order_release);
    }
    start_round(pool);
    work(pool, 0, pool->threads);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++) relax(spins);
}
