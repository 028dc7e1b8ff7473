/* Overwrites staged rows, which may be in mapped scratch files: see fields/backlog.py. */
#include "core.h"

#include <stdatomic.h>

#define PAGE 4096 /* or a multiple */
#define GRAB_BYTES (64 << 10)

typedef struct {
    const Overwrite *request;
    atomic_llong next;
    atomic_int failed;
} Job;

INLINE uint8_t *row_at(const Overwrite *request, int64_t i) {
    return (uint8_t *)chunk_of(request->staged, request->heap, request->rows[i])->address + offset_in_chunk(request->heap, request->rows[i]);
}

/* Writes one byte of each page, as it was. */
static void touch_rows(void *argument) {
    const Overwrite *request = argument;
    size_t size = request->heap->row_bytes;
    uintptr_t last = 0;
    for (int64_t i = 0; i < request->count; i++) {
        uintptr_t row = (uintptr_t)row_at(request, i);
        for (uintptr_t at = row; at < row + size; last = at / PAGE, at += PAGE - at % PAGE)
            if (at / PAGE != last) *(volatile uint8_t *)at = *(volatile uint8_t *)at;
    }
}

/* For each cache line that it writes, it asks for one of the next row. */
static void write_row(const Overwrite *request, int64_t i) {
    size_t size = request->heap->row_bytes, at = 0;
    const uint8_t *value = request->values + request->places[i] * size;
    uint8_t *row = row_at(request, i), *next = row_at(request, LEAST(i + 1, request->count - 1));
    for (; at + 64 <= size; at += 64) {
        __builtin_prefetch(next + at, 1);
        memcpy(row + at, value + at, 64);
    }
    memcpy(row + at, value + at, size - at);
}

static void write_rows(void *argument) {
    Job *job = argument;
    int64_t grab = 1 + GRAB_BYTES / job->request->heap->row_bytes, count = job->request->count;
    for (int64_t first; (first = atomic_fetch_add(&job->next, grab)) < count;)
        for (int64_t i = first; i < LEAST(first + grab, count); i++) write_row(job->request, i);
}

static void work(void *argument) {
    if (!guarded(write_rows, argument)) ((Job *)argument)->failed = 1;
}

int overwrite(const Overwrite *request) {
    for (int64_t i = 0; i < request->count; i++) {
        const Chunk *chunk = chunk_of(request->staged, request->heap, request->rows[i]);
        if (!chunk || chunk->kind != PLAIN) return 0;
    }
    if (!request->values) return guarded(touch_rows, (void *)request);
    Job job = {.request = request};
    pool_run(work, &job, (int)LEAST(request->threads, request->count * request->heap->row_bytes / BYTES_PER_THREAD));
    return !job.failed;
}
