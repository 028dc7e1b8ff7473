/* An LZ4 encoder for frames, whose output any Blosc reads. Decoding takes its time for each match, however short, so this
 * makes few and long ones. None reaches back more than a row, so that rolling.c can decode them. */
#include "lz4.h"

#include <stdlib.h>

#define SHORTEST 16
#define LONG_ENOUGH 64 /* No better match is looked for. */
#define HASH_BITS 13
#define FIRST_TRIES 12 /* places with the same hash: in a chunk's first row, which has no row before it to repeat, */
#define LATER_TRIES 2  /* and in the others */
#define LOOK_AHEAD 2

typedef struct { size_t length, distance; } Match;

typedef struct {
    const uint8_t *in, *end; /* No match goes past `end`. */
    size_t row_bytes, line_bytes;
    uint32_t latest[1 << HASH_BITS]; /* by the hash of eight bytes: where they last began */
    uint16_t earlier[1 << 16];       /* by place: how far back the one before with that hash is */
} Finder;

INLINE uint32_t *latest_like(Finder *finder, size_t at) {
    return &finder->latest[(uint64_t)load64(finder->in + at) * 0x9E3779B185EBCA87u >> (64 - HASH_BITS)];
}

INLINE void remember(Finder *finder, size_t at) {
    uint32_t *latest = latest_like(finder, at);
    finder->earlier[(uint16_t)at] = at - *latest > UINT16_MAX ? 0 : (uint16_t)(at - *latest);
    *latest = (uint32_t)at;
}

INLINE void try_distance(const Finder *finder, size_t at, size_t distance, Match *best) {
    const uint8_t *const start = finder->in + at, *here = start;
    if (distance > at || start[best->length] != start[best->length - distance]) return;
    for (uint64_t difference; here + 8 <= finder->end; here += 8)
        if ((difference = (uint64_t)(load64(here) ^ load64(here - distance)))) {
            here += __builtin_ctzll(difference) / 8;
            break;
        }
    if ((size_t)(here - start) > best->length) *best = (Match){(size_t)(here - start), distance};
}

INLINE Match find(Finder *finder, size_t at) {
    Match best = {0, 0};
    try_distance(finder, at, finder->row_bytes, &best);
    if (best.length >= SHORTEST) return best; /* It costs nothing to decode. */
    try_distance(finder, at, finder->line_bytes, &best);
    try_distance(finder, at, 1, &best);
    size_t distance = at - *latest_like(finder, at), step = 1;
    for (int tries = at < finder->row_bytes ? FIRST_TRIES : LATER_TRIES; tries && step; tries--, distance += step) {
        if (best.length >= LONG_ENOUGH || distance - 1 >= LEAST(at, finder->row_bytes)) break;
        try_distance(finder, at, distance, &best);
        step = finder->earlier[(uint16_t)(at - distance)];
    }
    return best;
}

INLINE uint8_t *put_length(uint8_t *out, size_t length) {
    if (length < 15) return out;
    for (length -= 15; length >= 255; length -= 255) *out++ = 255;
    return *out++ = (uint8_t)length, out;
}

/* The last sequence has a match of length 0. Returns NULL if it would not end before `out_end`. */
INLINE uint8_t *put_sequence(uint8_t *out, const uint8_t *out_end, const uint8_t *literals, size_t count, Match match) {
    if (count + (count + match.length) / 255 + 8 >= (size_t)(out_end - out)) return NULL;
    *out++ = (uint8_t)(LEAST(count, 15) << 4 | (match.length ? LEAST(match.length - 4, 15) : 0));
    out = (uint8_t *)memcpy(put_length(out, count), literals, count) + count;
    if (!match.length) return out;
    out[0] = (uint8_t)match.distance, out[1] = (uint8_t)(match.distance >> 8);
    return put_length(out + 2, match.length - 4);
}

/* LZ4 wants the last match to begin 12 bytes before the end at the latest, and to leave 5. */
static uint8_t *put_block(Finder *finder, const uint8_t *in, size_t size, uint8_t *out, const uint8_t *out_end) {
    size_t done = 0, remembered = 0;
    memset(finder->latest, 0, sizeof finder->latest);
    finder->in = in, finder->end = in + size - 5, finder->earlier[0] = 0;
    for (size_t at = 1; at + SHORTEST + LOOK_AHEAD + 12 < size;) {
        while (at < finder->row_bytes && remembered < at) remember(finder, remembered++);
        Match match = find(finder, at);
        if (match.length < SHORTEST) {
            if (at >= finder->row_bytes) remember(finder, at);
            at += 1 + (at - done) / 128; /* Hurry through noise. */
            continue;
        }
        for (size_t from = at, ahead = 1; ahead <= LOOK_AHEAD && match.length < LONG_ENOUGH; ahead++) {
            if (match.distance == finder->row_bytes) break;
            Match later = find(finder, from + ahead);
            if (later.length > match.length + from + ahead - at) match = later, at = from + ahead;
        }
        while (at > done && at > match.distance && in[at - 1] == in[at - 1 - match.distance]) at--, match.length++;
        if (!(out = put_sequence(out, out_end, in + done, at - done, match))) return NULL;
        done = at += match.length;
    }
    return put_sequence(out, out_end, in + done, size - done, (Match){0, 0});
}

/* A Blosc container with one block, or with the bytes as they are, and then its checksum. */
static size_t put_chunk(Finder *finder, const uint8_t *in, size_t size, uint8_t *out) {
    uint8_t *block = out + BLOSC_HEADER + 8, *end = put_block(finder, in, size, block, out + BLOSC_HEADER + size);
    uint32_t flags = FORMAT_LZ4 | UNSPLIT | (end ? 0 : COPIED), stored = (uint32_t)(end ? (size_t)(end - out) : BLOSC_HEADER + size);
    uint32_t head[] = {2 | 1 << 8 | flags << 16 | 1 << 24, size, size, stored, BLOSC_HEADER + 4, stored - BLOSC_HEADER - 8};
    memcpy(out, head, sizeof head);
    if (!end) memcpy(out + BLOSC_HEADER, in, size);
    uint32_t checksum = crc32c(out, stored);
    memcpy(out + stored, &checksum, 4);
    return stored + 4;
}

int compress_frames(const Compression *request) {
    Finder *finder = malloc(sizeof *finder);
    if (!finder) return 0;
    finder->row_bytes = request->row_bytes, finder->line_bytes = request->line_bytes;
    int64_t *bounds = request->bounds;
    for (size_t i = bounds[0] = 0, size = request->chunk_bytes; i < request->count; i++)
        bounds[i + 1] = bounds[i] + put_chunk(finder, request->chunks + i * size, size, request->out + bounds[i]);
    free(finder);
    return 1;
}
