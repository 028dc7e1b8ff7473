/* Decodes a chunk a row at a time, each in the place of the last. What repeats the row before then needs no copying.
 * It takes the chunks whose matches reach back a row at most, as compress.c makes them, and trusts no byte of them. */
#include "lz4.h"

static const uint8_t ones_then_zeros[64] = {[0 ... 31] = 255};

int rolling_start(Rolling *rolling, const Decoder *started, size_t row_bytes) {
    size_t first = BLOSC_HEADER + 8, stored = started->source_size - first;
    if (started->block_size != started->size || started->source_size < first || stored >= started->size ||
        load32(started->source + BLOSC_HEADER) != first - 4 || load32(started->source + first - 4) != stored)
        return 0;
    const uint8_t *in = started->source + first;
    *rolling = (Rolling){.in = in, .literals = in, .in_end = in + stored, .row = started->out, .size = row_bytes};
    return 1;
}

/* Copies exactly `length` bytes. Those from before the row's start are still at its end. */
static void copy_within(uint8_t *row, size_t size, size_t at, size_t distance, size_t length) {
    if (distance > at) {
        size_t part = LEAST(length, distance - at);
        memmove(row + at, row + at + size - distance, part);
        at += part, length -= part;
    }
    for (size_t from = at - distance, part; length; at += part, length -= part)
        memcpy(row + at, row + from, part = LEAST(length, at - from));
}

/* In the first row, there is nothing to keep beyond what is written. */
INLINE int decode_row(Rolling *rolling, int is_first) {
    const uint8_t *in = rolling->in, *const in_end = rolling->in_end, *literals = rolling->literals;
    size_t count = rolling->count, distance = rolling->distance, length = rolling->length, at = 0;
    const size_t size = rolling->size;
    uint8_t *const row = rolling->row;
    for (;;) {
        size_t part = LEAST(count, size - at);
        memcpy(row + at, literals, part);
        at += part, literals += part, count -= part;
        if ((part = LEAST(length, size - at))) {
            if (distance - 1 >= (is_first ? at : size)) return 0;
            if (distance < size) copy_within(row, size, at, distance, part);
            at += part, length -= part;
        }
        if (at == size) break;
        for (;;) { /* until a sequence that runs into the next row, or is not like most */
            if (UNLIKELY(in == in_end)) return 0;
            size_t token = *in++;
            if (UNLIKELY((count = token >> 4) == 15) && !extend_length(&in, in_end, &count)) return 0;
            if (UNLIKELY(count + 3 > (size_t)(in_end - in))) { /* the last sequence, which has no match */
                if (count != (size_t)(in_end - in)) return 0;
                literals = in, in = in_end, length = 0;
                break;
            }
            literals = in, in += count;
            size_t is_long = (token & 15) == 15, more = in[2] & -is_long;
            distance = in[0] | (size_t)in[1] << 8, length = (token & 15) + 4 + more;
            in += 2 + is_long;
            if (UNLIKELY(more == 255) && !extend_length(&in, in_end, &length)) return 0;
            if (UNLIKELY(at + count + length >= size || in_end - in < 32)) break;
            if (is_first) {
                if (UNLIKELY(distance - 1 >= at + count)) return 0;
                copy32(row + at, literals);
                for (size_t done = 32; UNLIKELY(done < count); done += 32) copy32(row + at + done, literals + done);
                copy_match(row + at + count, distance, length);
            } else {
                if (UNLIKELY(distance != size || count > 32)) break;
                Wide mask = *(const Wide *)(ones_then_zeros + 32 - count), *place = (Wide *)(row + at);
                *place = (*(const Wide *)literals & mask) | (*place & ~mask);
            }
            at += count + length;
        }
    }
    rolling->in = in, rolling->literals = literals;
    rolling->count = count, rolling->distance = distance, rolling->length = length;
    return ++rolling->rows, 1;
}

INLINE int decode_rows(Rolling *rolling, size_t rows) {
    if (!rolling->rows && !decode_row(rolling, 1)) return 0;
    while (rolling->rows < rows)
        if (!decode_row(rolling, 0)) return 0;
    return 1;
}

AVX2 static int rows_avx2(Rolling *rolling, size_t rows) { return decode_rows(rolling, rows); }
static int rows_portable(Rolling *rolling, size_t rows) { return decode_rows(rolling, rows); }

int rolling_advance(Rolling *rolling, size_t rows) { return (HAS_AVX2 ? rows_avx2 : rows_portable)(rolling, rows); }
