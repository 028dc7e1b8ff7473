/* Copies between the rows of a ring and its columns: for a batch, and from their files when a store is opened. */
#include "lz4.h"

#include <stdatomic.h>
#include <stdlib.h>

#define AT_ONCE 256 /* rows, which then stay in the cache for all of their columns */
#define ROWS_PER_THREAD 4096

typedef struct { const Table *table; const int64_t *ids; const Column *columns; int64_t count, column_count; atomic_llong next; } Taking;

static void take_rows(void *argument) {
    Taking *job = argument;
    const Table *table = job->table;
    const int64_t *ids = job->ids;
    const uint8_t *rows[AT_ONCE];
    for (int64_t first; (first = atomic_fetch_add(&job->next, AT_ONCE)) < job->count;) {
        int64_t some = LEAST(AT_ONCE, job->count - first);
        for (int64_t i = 0; i < some; i++) {
            if (!(rows[i] = ids[first + i] < 0 ? NULL : table->rows + ids[first + i] % table->slots * table->row_size)) continue;
            __builtin_prefetch(rows[i]);
            __builtin_prefetch(rows[i] + table->row_size - 1);
        }
        for (const Column *column = job->columns; column < job->columns + job->column_count; column++) {
            const int64_t size = column->size, offset = column->offset;
            uint8_t *to = (uint8_t *)column->memory + first * size;
            for (int64_t i = 0; i < some; i++, to += size) {
                if (rows[i]) copy_value(to, rows[i] + offset, size);
                else memset(to, 0, size);
            }
        }
    }
}

void take(const Table *table, const int64_t *ids, int64_t count, const Column *columns, int64_t column_count, int64_t threads) {
    pool_run(take_rows, &(Taking){table, ids, columns, count, column_count, 0}, (int)LEAST(threads, count / ROWS_PER_THREAD));
}

/* One stream of a Blosc block, which is LZ4, or its bytes as they are. Returns where the next begins, or NULL. */
static const uint8_t *inflate(const uint8_t *in, const uint8_t *end, uint8_t *out, size_t size) {
    if (end - in < 4 || load32(in) > (size_t)(end - in) - 4) return NULL;
    size_t stored = load32(in);
    Decoder decoder = {.in = in + 4, .in_end = in + 4 + stored, .out = out, .size = size, .block_end = size};
    if (stored == size) memcpy(out, in + 4, size);
    else if (!blosc_advance(&decoder, size) || decoder.done != size || decoder.in != decoder.in_end) return NULL;
    return decoder.in_end;
}

/* A chunk of shuffled LZ4, as `size` bytes. NULL if it is anything else. */
static const uint8_t *unpack(const Chunk *chunk, uint8_t *out, uint8_t *spare, size_t size) {
    const uint8_t *in = chunk->address, *end = in + chunk->size - 4;
    if (chunk->size < BLOSC_HEADER + 4 || crc32c(in, end - in) != load32(end)) return NULL;
    size_t flags = in[2], item = in[3], block = load32(in + 8), stored = end - in;
    if (in[0] != 2 || load32(in + 4) != size || load32(in + 12) != stored) return NULL;
    if (flags & COPIED) return stored == BLOSC_HEADER + size ? in + BLOSC_HEADER : NULL;
    if ((flags & (FORMAT_MASK | SHUFFLED)) != (FORMAT_LZ4 | 1) || !item || item > 16 || block < 128 * item || block % item ||
        size % item || BLOSC_HEADER + 4 * ((size + block - 1) / block) > stored)
        return NULL;
    for (size_t at = 0; at < size; at += block) {
        size_t bytes = LEAST(block, size - at), streams = (flags & UNSPLIT) || bytes < block ? 1 : item;
        size_t offset = load32(in + BLOSC_HEADER + 4 * (at / block));
        const uint8_t *next = offset < stored ? in + offset : NULL;
        for (size_t i = 0; next && i < streams; i++) next = inflate(next, end, spare + i * (bytes / streams), bytes / streams);
        if (!next) return NULL;
        interleave(out + at, spare, bytes / item, item, 1);
    }
    return out;
}

/* Returns the highest value, as an unsigned number, if they have four or eight bytes. */
INLINE uint64_t spread(uint8_t *to, size_t stride, const uint8_t *from, size_t size, int64_t count) {
    uint64_t highest = 0;
    for (; count--; to += stride, from += size) {
        copy_value(to, from, size);
        highest = MOST(highest, size == 8 ? (uint64_t)load64(from) : size == 4 ? (uint64_t)(int32_t)load32(from) : 0);
    }
    return highest;
}

typedef struct {
    const Filling *request;
    size_t row_bytes;
    atomic_llong next;
    atomic_int failed;
} Job;

typedef struct { Job *job; uint8_t *memory; const uint8_t **values; } Worker;

static int fill_chunk(const Worker *worker, int64_t index) {
    const Filling *request = worker->job->request;
    const Table *table = &request->table;
    int64_t rows = request->chunk_rows, stride = table->row_size;
    uint8_t *out = worker->memory, *spare = out + rows * worker->job->row_bytes;
    for (int64_t c = 0; c < request->column_count; out += rows * request->columns[c++].size) {
        const Chunk *chunk = (const Chunk *)request->columns[c].memory + index;
        if (!(worker->values[c] = unpack(chunk, out, spare, rows * request->columns[c].size))) return 0;
    }
    for (int64_t done = 0, some; done < rows; done += some) {
        int64_t slot = (table->start + index * rows + done) % table->slots;
        some = LEAST(LEAST(AT_ONCE, rows - done), table->slots - slot);
        for (int64_t c = 0; c < request->column_count; c++) {
            const Column *column = &request->columns[c];
            uint8_t *to = table->rows + slot * stride + column->offset;
            const uint8_t *from = worker->values[c] + done * column->size;
            uint64_t highest = column->size == 8   ? spread(to, stride, from, 8, some)
                               : column->size == 4 ? spread(to, stride, from, 4, some)
                               : column->size == 1 ? spread(to, stride, from, 1, some)
                                                   : spread(to, stride, from, column->size, some);
            if (highest > (uint64_t)column->most) return 0;
        }
    }
    return 1;
}

static void fill_chunks(void *argument) {
    Worker *worker = argument;
    Job *job = worker->job;
    int64_t count = (job->request->table.stop - job->request->table.start) / job->request->chunk_rows;
    for (int64_t index; !job->failed && (index = atomic_fetch_add(&job->next, 1)) < count;)
        if (!fill_chunk(worker, index)) job->failed = 1;
}

static void work(void *argument) {
    Job *job = argument;
    Worker worker = {job, malloc(2 * job->row_bytes * job->request->chunk_rows + DECODE_SLACK),
                     malloc(job->request->column_count * sizeof(uint8_t *))};
    if (!worker.memory || !worker.values || !guarded(fill_chunks, &worker)) job->failed = 1;
    free(worker.memory);
    free(worker.values);
}

int fill_ring(const Filling *request) {
    Job job = {.request = request};
    for (int64_t c = 0; c < request->column_count; c++) job.row_bytes += request->columns[c].size;
    int64_t bytes = (request->table.stop - request->table.start) * job.row_bytes;
    pool_run(work, &job, (int)LEAST(request->threads, bytes / (16 * BYTES_PER_THREAD)));
    return !job.failed;
}
