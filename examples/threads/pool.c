/* Kernels last microseconds, so workers spin between them and sleep only after a pause. Each starts
 * on its own run of tiles, to meet the same rows kernel after kernel, and then helps the others. */
#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { LINE = 128, SPINS = 20000 };

typedef struct Pool Pool;

typedef struct {
    _Alignas(LINE) atomic_size_t next;
    size_t end;
    pthread_t thread;
    Pool *pool;
} Worker;

struct Pool {
    atomic_size_t round; /* odd while a job is open */
    atomic_size_t inside, sleepers;
    atomic_int stopping;
    void (*task)(void *, size_t, size_t);
    void *job;
    size_t count;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    Worker workers[];
};

static void relax(size_t turn) {
    if (turn % 256 == 255) sched_yield(); /* in case threads outnumber cores */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void drain(Pool *pool, size_t self) {
    for (size_t tried = 0; tried < pool->count; tried++) {
        Worker *owner = &pool->workers[(self + tried) % pool->count];
        for (size_t tile; (tile = owner->next++) < owner->end;) pool->task(pool->job, tile, self);
    }
}

static void wake_all(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void await_change(Pool *pool, size_t round) {
    for (size_t turn = 0; turn < SPINS; turn++) {
        if (pool->round != round) return;
        relax(turn);
    }
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (pool->round == round && !pool->stopping) pthread_cond_wait(&pool->wake, &pool->mutex);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
}

static void *work(void *argument) {
    Worker *self = argument;
    Pool *pool = self->pool;
    while (!pool->stopping) {
        size_t round = pool->round;
        if (round % 2) {
            pool->inside++;
            if (pool->round == round) drain(pool, (size_t)(self - pool->workers));
            pool->inside--;
        }
        await_change(pool, round);
    }
    return NULL;
}

void pool_for(void *opaque, void (*task)(void *, size_t, size_t), void *job, size_t tiles) {
    Pool *pool = opaque;
    pool->task = task, pool->job = job;
    for (size_t i = 0; i < pool->count; i++) {
        atomic_store_explicit(&pool->workers[i].next, tiles * i / pool->count, memory_order_relaxed);
        pool->workers[i].end = tiles * (i + 1) / pool->count;
    }
    pool->round++;
    if (pool->sleepers) wake_all(pool);
    drain(pool, 0);
    pool->round++;
    for (size_t turn = 0; pool->inside; turn++) relax(turn);
}

void *pool_start(size_t workers) {
    if (workers < 1 || workers > 1024) return NULL;
    Pool *pool = aligned_alloc(LINE, sizeof(Pool) + workers * sizeof(Worker));
    if (!pool) return NULL;
    *pool = (Pool){.count = 1};
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (; pool->count < workers; pool->count++) {
        Worker *worker = &pool->workers[pool->count];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, work, worker)) {
            pool_stop(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_stop(void *opaque) {
    Pool *pool = opaque;
    pool->stopping = 1;
    wake_all(pool);
    for (size_t i = 1; i < pool->count; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
