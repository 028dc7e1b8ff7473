/* Overwrites staged rows, which may be in mapped scratch files: see fields/backlog.py. */
#include "core.h"

#include <stdatomic.h>

#define GRAB_BYTES (64 << 10)

typedef struct {
    const Overwrite *request;
    atomic_llong next;
    atomic_int failed;
} Job;

static void write_row(const Overwrite *request, int64_t i) {
    size_t size = request->heap->row_bytes;
    uint8_t *row = (uint8_t *)chunk_of(request->staged, request->heap, request->rows[i])->address;
    row += offset_in_chunk(request->heap, request->rows[i]);
    if (!request->values) { /* one byte of each page, as it was */
        volatile uint8_t *bytes = row;
        for (size_t at = 0; at < size; at += 4096 - (uintptr_t)(row + at) % 4096) bytes[at] = bytes[at];
    } else if (HAS_AVX2 && size >= 1024) {
        stream(row, request->values + request->places[i] * size, size);
    } else {
        memcpy(row, request->values + request->places[i] * size, size);
    }
}

static void write_rows(void *argument) {
    Job *job = argument;
    int64_t grab = 1 + GRAB_BYTES / job->request->heap->row_bytes, count = job->request->count;
    for (int64_t first; (first = atomic_fetch_add(&job->next, grab)) < count;)
        for (int64_t i = first; i < LEAST(first + grab, count); i++) write_row(job->request, i);
}

static void work(void *argument) {
    if (!guarded(write_rows, argument)) ((Job *)argument)->failed = 1;
    end_streams();
}

int overwrite(const Overwrite *request) {
    for (int64_t i = 0; i < request->count; i++) {
        const Chunk *chunk = chunk_of(request->staged, request->heap, request->rows[i]);
        if (!chunk || chunk->kind != PLAIN) return 0;
    }
    Job job = {.request = request};
    pool_run(work, &job, (int)LEAST(request->threads, request->count * request->heap->row_bytes / BYTES_PER_THREAD));
    return !job.failed;
}
