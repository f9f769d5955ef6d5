/* A pthread pool for an exported library. Build pool.c with -std=c11 -pthread, then:
 *
 *     context.workers = 4;
 *     context.pool = pool_start(context.workers);
 *     context.parallel_for = pool_for;
 */
#ifndef POOL_H
#define POOL_H

#include <stddef.h>

/* Starts `workers - 1` threads, since the caller works too. NULL if that fails. */
void *pool_start(size_t workers);
/* One caller at a time. */
void pool_for(void *pool, void (*task)(void *, size_t, size_t), void *job, size_t tiles);
void pool_stop(void *pool);

#endif
