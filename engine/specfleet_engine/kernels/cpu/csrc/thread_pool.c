/* A thread pool that runs a list of operations.
 *
 * An operation ends when its items are done, not when every thread has reached a barrier. So a thread that the system
 * has descheduled delays nobody unless it is inside an item. Waiting threads yield, so that replicas can share cores.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "ops.h"

#define SPINS 256        /* before a waiting thread starts to yield */
#define LINGER_NS 500000 /* before an idle thread sleeps; passes of one step follow each other sooner */

typedef struct {
    _Alignas(64) _Atomic int64_t value;
} Counter;

typedef struct {
    int64_t threads, capacity, op_count;
    const Op *ops;
    const Batch *batch;
    Counter *counters; /* [op][items taken from each thread's share, then items done] */
    Counter run;       /* odd while a run is open; negative once the pool is stopping */
    Counter inside, joined;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t *workers;
} ThreadPool;

static Work *const WORK[] = {
    [EMBED] = embed_row,       [NORM] = norm_row,             [SELECT] = select_row,          [STAGE] = stage_row,
    [LINEAR] = multiply_panel, [LINEAR_ADD] = multiply_panel, [LINEAR_GATE] = multiply_panel, [STORE_KV] = store_kv,
    [ATTEND] = attend,         [SAMPLE] = sample_row,             [NORM_HEADS] = norm_heads,      [CLEAR] = clear_row,
    [ROUTE] = route,           [STAGE_EXPERT] = stage_row,     [ADD_BIAS] = add_bias,          [ADD_NORMED] = add_normed,
    [NORM_QK] = norm_qk,       [LORA] = lora_update,
};

static int64_t items_of(const Op *op, const Batch *batch) {
    if (WORK[op->kind] == multiply_panel) return panel_items(op, batch);
    if (op->kind == STORE_KV || op->kind == ATTEND) return batch->tile_count * ((const LayerCache *)op->extra)->kv_heads;
    if (op->kind == LORA) return batch->adapters ? rows_of(op, batch) * ((const Lora *)op->extra)->parts : 0;
    return op->kind == ROUTE ? 1 : rows_of(op, batch);
}

static void await(Counter *counter, int64_t wanted) {
    for (int64_t spins = 0; counter->value != wanted; spins++) {
        if (spins >= SPINS) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
}

/* For each operation, a thread works through its own share, which is contiguous in memory, and then steals others'. */
static void run_ops(ThreadPool *pool, int64_t me) {
    int64_t threads = pool->threads;
    for (int64_t i = 0; i < pool->op_count; i++) {
        const Op *op = &pool->ops[i];
        Counter *taken = pool->counters + i * (threads + 1), *done = taken + threads;
        int64_t items = items_of(op, pool->batch), mine = 0;
        if (!items) continue;
        for (int64_t turn = 0; turn < threads; turn++) {
            int64_t owner = (me + turn) % threads, first = CEIL_DIV(items * owner, threads);
            int64_t share = CEIL_DIV(items * (owner + 1), threads) - first, next;
            while (taken[owner].value < share && (next = taken[owner].value++) < share)
                WORK[op->kind](op, pool->batch, first + next), mine++;
        }
        if (mine) done->value += mine;
        await(done, items);
    }
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void *worker_main(void *argument) {
    ThreadPool *pool = argument;
    int64_t me = ++pool->joined.value;
    for (int64_t run = 0; run >= 0;) {
        for (int64_t since = now_ns(); pool->run.value == run && now_ns() - since < LINGER_NS;) sched_yield();
        if (pool->run.value == run) {
            pthread_mutex_lock(&pool->lock);
            while (pool->run.value == run) pthread_cond_wait(&pool->wake, &pool->lock);
            pthread_mutex_unlock(&pool->lock);
        }
        pool->inside.value++; /* before the look at `run`, so that the run cannot close unnoticed in between */
        run = pool->run.value;
        if (run > 0 && run % 2) run_ops(pool, me);
        pool->inside.value--;
    }
    return NULL;
}

static void publish_run(ThreadPool *pool, int64_t run) {
    pthread_mutex_lock(&pool->lock);
    pool->run.value = run;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

/* The caller is one of the threads. If the system grants fewer, the pool is smaller. */
EXPORT ThreadPool *specfleet_team_start(int64_t threads) {
    ThreadPool *pool = aligned_alloc(64, sizeof(ThreadPool));
    if (!pool) return NULL;
    *pool = (ThreadPool){.threads = 1, .workers = calloc(threads, sizeof(pthread_t))};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    while (pool->workers && pool->threads < threads && !pthread_create(&pool->workers[pool->threads], NULL, worker_main, pool))
        pool->threads++;
    return pool;
}

EXPORT void specfleet_team_stop(ThreadPool *pool) {
    publish_run(pool, -1);
    for (int64_t i = 1; i < pool->threads; i++) pthread_join(pool->workers[i], NULL);
    free(pool->workers), free(pool->counters), free(pool);
}

/* One caller at a time. Returns 0 if memory ran out. */
EXPORT int64_t specfleet_run(ThreadPool *pool, const Op *ops, int64_t op_count, const Batch *batch) {
    int64_t needed = op_count * (pool->threads + 1);
    if (needed > pool->capacity) {
        free(pool->counters);
        pool->counters = aligned_alloc(64, needed * sizeof(Counter));
        pool->capacity = pool->counters ? needed : 0;
        if (!pool->counters) return 0;
    }
    memset(pool->counters, 0, needed * sizeof(Counter));
    pool->ops = ops, pool->op_count = op_count, pool->batch = batch;
    publish_run(pool, pool->run.value + 1);
    run_ops(pool, 0);
    pool->run.value++;
    await(&pool->inside, 0);
    return 1;
}
