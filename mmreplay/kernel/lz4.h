/* What the encoder and the two decoders of LZ4 share. */
#ifndef MMREPLAY_LZ4_H
#define MMREPLAY_LZ4_H

#include "core.h"

enum { SHUFFLED = 0x05, COPIED = 0x02, UNSPLIT = 0x10, FORMAT_MASK = 0xE0, FORMAT_LZ4 = 0x20 }; /* Blosc's flags */

typedef uint8_t Wide __attribute__((vector_size(32), aligned(1), may_alias));
INLINE void copy32(uint8_t *to, const uint8_t *from) { *(Wide *)to = *(const Wide *)from; }

/* A length of 15 goes on in the following bytes, up to the first that is not 255. */
INLINE int extend_length(const uint8_t **in, const uint8_t *end, size_t *length) {
    while (end - *in >= 8) { /* eight at a time, because where the run stops cannot be predicted */
        uint64_t inverted = ~(uint64_t)load64(*in);
        size_t full = inverted ? (size_t)__builtin_ctzll(inverted) / 8 : 8;
        *length += 255 * full, *in += full;
        if (inverted) return *length += *(*in)++, 1;
    }
    while (*in < end) {
        *length += **in;
        if (*(*in)++ != 255) return 1;
    }
    return 0;
}

/* May write up to 96 bytes past the match. */
INLINE void copy_match(uint8_t *to, size_t distance, size_t length) {
    const uint8_t *from = to - distance;
    uint8_t *end = to + length;
    if (LIKELY(distance >= 32 || distance >= length)) {
        copy32(to, from);
        if (length <= 32) return;
        size_t step = 32 - ((uintptr_t)to & 31); /* A store that straddles two cache lines costs double. */
        for (to += step, from += step; to < end; to += 96, from += 96) {
            copy32(to, from);
            copy32(to + 32, from + 32);
            copy32(to + 64, from + 64);
        }
    } else if (distance == 1) {
        Wide fill = (Wide){0} + *from;
        for (; to < end; to += 32) *(Wide *)to = fill;
    } else {
        /* A short period: each copy doubles the valid run, until wide copies no longer overlap. */
        for (; distance < 32 && to < end; to += distance, distance *= 2) copy32(to, from);
        for (; to < end; to += 32, from += 32) copy32(to, from);
    }
}

#endif
