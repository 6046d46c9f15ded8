// The threads of one device.
#pragma once

#include <stdint.h>

typedef struct Pool Pool;

// Does items [begin, end). `thread` is below `pool_threads`, and no two tasks share it at once.
typedef void Task(void *context, int64_t begin, int64_t end, int thread);

// `threads` counts the caller. If the system refuses some, the pool works with those it got.
Pool *pool_open(int threads);
void pool_close(Pool *pool);
int pool_threads(const Pool *pool);

// Does items [0, count) in tasks of `grain` items, and returns when all are done.
void parallel_for(Pool *pool, int64_t count, int64_t grain, Task *task, void *context);

// A monotonic clock.
int64_t now_ns(void);
