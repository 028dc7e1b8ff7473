/* Fills the rows of a ring from the files of its columns, when a store is opened.
 *
 * A chunk is decoded into planes, one for each byte of a number. Many planes are alike or stored as they are, and take
 * no memory of their own. Numbers are then put together a few rows at a time, so that each row is visited once. */
#include "lz4.h"

#include <stdlib.h>

#define AT_ONCE 64 /* rows */
#define MOST_PLANES 16
#define APART 192 /* bytes between planes, which would otherwise all fall into the same sets of the cache */

typedef struct { const uint8_t *at[MOST_PLANES]; size_t count; } Planes; /* One plane alone has the whole values. */
typedef struct { const uint8_t *stream, *plane; size_t size; } Known;     /* the shortest stream of late */
typedef struct {
    const Filling *request;
    Planes *planes; /* for each column */
    uint8_t *memory, *unused, *spare;
    Known known;
    int done;
} Job;

/* Decodes the stream at `*in`, which is LZ4 or its bytes as they are, and moves past it. NULL if it is malformed. */
static const uint8_t *inflate(const uint8_t **in, const uint8_t *end, uint8_t *out, size_t size) {
    if (end - *in < 4 || load32(*in) > (size_t)(end - *in) - 4) return NULL;
    const uint8_t *start = *in + 4;
    *in = start + load32(*in);
    if ((size_t)(*in - start) == size) return start;
    Decoder decoder = {.in = start, .in_end = *in, .out = out, .size = size, .block_end = size};
    return blosc_advance(&decoder, size) && decoder.done == size && decoder.in == decoder.in_end ? out : NULL;
}

/* The same, into the job's memory, unless the stream repeats a known one, as those of high bytes do. */
static const uint8_t *plane_of(Job *job, const uint8_t **in, const uint8_t *end, size_t size) {
    const uint8_t *stream = *in;
    Known *known = &job->known;
    size_t known_bytes = known->size == size ? 4 + (size_t)load32(known->stream) : SIZE_MAX;
    if (known_bytes <= (size_t)(end - stream) && !memcmp(stream, known->stream, known_bytes)) return *in += known_bytes, known->plane;
    const uint8_t *plane = inflate(in, end, job->unused, size);
    if (plane == job->unused) job->unused += size + APART;
    if (plane && (size_t)(*in - stream) <= known_bytes) *known = (Known){stream, plane, size};
    return plane;
}

/* A chunk of shuffled LZ4 that holds `size` bytes. 0 if it is anything else. */
static int unpack(Job *job, const Chunk *chunk, size_t row_bytes, size_t size, Planes *planes) {
    const uint8_t *in = chunk->address, *end = in + chunk->size - 4;
    if (chunk->size < BLOSC_HEADER + 4 || crc32c(in, end - in) != load32(end)) return 0;
    size_t flags = in[2], item = in[3], block = load32(in + 8), stored = end - in;
    if (in[0] != 2 || load32(in + 4) != size || load32(in + 12) != stored) return 0;
    if (flags & COPIED) return *planes = (Planes){{in + BLOSC_HEADER}, 1}, stored == BLOSC_HEADER + size;
    if ((flags & (FORMAT_MASK | SHUFFLED)) != (FORMAT_LZ4 | 1) || !item || item > MOST_PLANES || block < 128 * item ||
        block % item || row_bytes % item || BLOSC_HEADER + 4 * ((size + block - 1) / block) > stored)
        return 0;
    for (size_t at = 0; at < size; at += block) {
        size_t bytes = LEAST(block, size - at), streams = (flags & UNSPLIT) || bytes < block ? 1 : item;
        size_t offset = load32(in + BLOSC_HEADER + 4 * (at / block)), each = bytes / streams;
        const uint8_t *next = in + LEAST(offset, stored), *plane;
        if (block == size && streams == item) {
            for (planes->count = 0; planes->count < item; planes->at[planes->count++] = plane)
                if (!(plane = plane_of(job, &next, end, each))) return 0;
            return 1;
        }
        for (uint8_t *to = job->spare; to < job->spare + bytes; to += each) {
            if (!(plane = inflate(&next, end, to, each))) return 0;
            if (plane != to) memcpy(to, plane, each);
        }
        interleave(job->unused + at, job->spare, bytes / item, item, 1);
    }
    *planes = (Planes){{job->unused}, 1};
    job->unused += size + APART;
    return 1;
}

INLINE void weave(uint8_t *restrict to, const Planes *planes, size_t item, size_t first, size_t count) {
    const Planes from = *planes;
    for (size_t byte = 0; byte < item; byte++) /* There are too many planes for the processor to see ahead by itself. */
        for (size_t i = 0; i < count; i += 64) __builtin_prefetch((void *)((uintptr_t)from.at[byte] + first + count + i));
#pragma GCC ivdep
    for (size_t i = 0; i < count; i++)
#pragma GCC unroll 8
        for (size_t byte = 0; byte < item; byte++) to[i * item + byte] = from.at[byte][first + i];
}

/* The values of some rows, which may be put together in `spare`. */
INLINE const uint8_t *values_of(const Planes *planes, size_t size, size_t row, size_t rows, uint8_t *spare) {
    size_t item = planes->count;
    if (item == 1) return planes->at[0] + row * size;
    if (item == 8) weave(spare, planes, 8, row * size / 8, rows * size / 8);
    else if (item == 4) weave(spare, planes, 4, row * size / 4, rows * size / 4);
    else if (item == 2) weave(spare, planes, 2, row * size / 2, rows * size / 2);
    else weave(spare, planes, item, row * size / item, rows * size / item);
    return spare;
}

/* Whether any of these whole numbers of four or eight bytes is negative, or over `most`. */
INLINE int is_beyond(const uint8_t *values, size_t size, int64_t count, int64_t most) {
    uint64_t wide = 0;
    uint32_t narrow = 0, narrow_most = LEAST(most, INT32_MAX);
    for (int64_t i = 0; size == 8 && i < count; i++) wide |= load64(values + 8 * i) | ((uint64_t)most - load64(values + 8 * i));
    for (int64_t i = 0; size == 4 && i < count; i++) narrow |= load32(values + 4 * i) | (narrow_most - load32(values + 4 * i));
    return wide >> 63 || narrow >> 31;
}

INLINE void spread(uint8_t *to, size_t stride, const uint8_t *from, size_t size, int64_t count) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; i++) copy_value(to + i * stride, from + i * size, size);
}

/* From the planes' `row` on. Meanwhile the rows that follow in the ring are brought into the cache. */
INLINE int fill_rows(const Job *job, uint8_t *rows, int64_t row, int64_t count) {
    const int64_t stride = job->request->table.row_size, columns = job->request->column_count;
    const int64_t share = (count * stride / 64 / columns + 1) * 64;
    for (int64_t c = 0; c < columns; c++) {
        const Column column = job->request->columns[c];
        for (int64_t at = 0; at < share; at += 64) __builtin_prefetch((void *)((uintptr_t)rows + 2 * count * stride + c * share + at), 1);
        const uint8_t *from = values_of(&job->planes[c], column.size, row, count, job->spare);
        if (column.most >= 0 && is_beyond(from, column.size, count, column.most)) return 0;
        if (column.size == 8) spread(rows + column.offset, stride, from, 8, count);
        else if (column.size == 4) spread(rows + column.offset, stride, from, 4, count);
        else if (column.size == 1) spread(rows + column.offset, stride, from, 1, count);
        else spread(rows + column.offset, stride, from, column.size, count);
    }
    return 1;
}

INLINE int fill_chunk(Job *job, int64_t index) {
    const Filling *request = job->request;
    const int64_t rows = request->chunk_rows, first = request->table.start + index * rows;
    Table table = request->table;
    job->unused = job->memory, job->known = (Known){0};
    for (int64_t c = 0; c < request->column_count; c++) {
        const Column *column = &request->columns[c];
        if (!unpack(job, (const Chunk *)column->memory + index, column->size, rows * column->size, &job->planes[c])) return 0;
    }
    table.start = request->linked_from;
    for (int64_t done = 0, some; done < rows; done += some) {
        int64_t slot = (first + done) % table.slots;
        some = LEAST(LEAST(AT_ONCE, rows - done), table.slots - slot);
        if (!fill_rows(job, table.rows + slot * table.row_size, done, some)) return 0;
        table.stop = first + done + some;
        if (request->linked_from >= 0) link_forward(&table, first + done, 0);
    }
    return 1;
}

AVX2 static int fill_avx2(Job *job, int64_t index) { return fill_chunk(job, index); }
static int fill_portable(Job *job, int64_t index) { return fill_chunk(job, index); }

static void fill_chunks(void *argument) {
    Job *job = argument;
    int64_t count = (job->request->table.stop - job->request->table.start) / job->request->chunk_rows, index = 0;
    while (index < count && (HAS_AVX2 ? fill_avx2 : fill_portable)(job, index)) index++;
    job->done = index == count;
}

int fill_ring(const Filling *request) {
    size_t bytes = 0;
    for (int64_t c = 0; c < request->column_count; c++) bytes += request->columns[c].size * request->chunk_rows + MOST_PLANES * APART;
    Job job = {request, malloc(request->column_count * sizeof(Planes)), .memory = malloc(2 * bytes)};
    if (job.planes && job.memory) {
        job.spare = job.memory + bytes;
        guarded(fill_chunks, &job);
    }
    free(job.planes);
    free(job.memory);
    return job.done;
}
