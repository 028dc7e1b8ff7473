/* A resumable decoder for Blosc containers of unshuffled LZ4 blocks. It trusts no byte of its input. */
#include "core.h"

enum { SHUFFLED = 0x05, COPIED = 0x02, UNSPLIT = 0x10, FORMAT_MASK = 0xE0, FORMAT_LZ4 = 0x20 };

int blosc_start(Decoder *decoder, const uint8_t *source, size_t source_size, uint8_t *out, size_t size) {
    if (source_size < BLOSC_HEADER || load32(source + 4) != size || load32(source + 12) != source_size) return BLOSC_BAD;
    uint8_t flags = source[2];
    if (flags & COPIED) return source_size == BLOSC_HEADER + size ? BLOSC_PLAIN : BLOSC_BAD;
    size_t block_size = load32(source + 8);
    if ((flags & FORMAT_MASK) != FORMAT_LZ4 || (flags & SHUFFLED) || !(source[3] == 1 || (flags & UNSPLIT)))
        return BLOSC_BAD;
    if (block_size == 0 || BLOSC_HEADER + 4 * ((size + block_size - 1) / block_size) > source_size) return BLOSC_BAD;
    *decoder = (Decoder){.source = source, .source_size = source_size, .out = out, .size = size, .block_size = block_size};
    return BLOSC_LZ4;
}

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

INLINE int decode_sequences(Decoder *decoder, size_t wanted) {
    const uint8_t *in = decoder->in, *const in_end = decoder->in_end;
    uint8_t *const start = decoder->out + decoder->block_start, *const end = decoder->out + decoder->block_end;
    uint8_t *out = decoder->out + decoder->done, *const goal = LEAST(decoder->out + wanted, end);
    while (out < goal) {
        if (UNLIKELY(in == in_end)) return 0;
        size_t token = *in++, length = token >> 4;
        if (LIKELY(length < 15 && in_end - in >= 17)) {
            memcpy(out, in, 16);
            out += length, in += length;
        } else {
            if (length == 15 && !extend_length(&in, in_end, &length)) return 0;
            if (length > (size_t)(in_end - in) || length > (size_t)(end - out)) return 0;
            memcpy(out, in, length);
            out += length, in += length;
            if (out == end && in == in_end) break;
            if (in_end - in < 3) return 0;
        }
        /* Half of all matches have a length byte, so taking it must not branch. */
        size_t distance = in[0] | (size_t)in[1] << 8, is_long = (token & 15) == 15, more = in[2] & -is_long;
        in += 2 + is_long;
        length = (token & 15) + 4 + more;
        if (UNLIKELY(more == 255) && !extend_length(&in, in_end, &length)) return 0;
        if (UNLIKELY(distance - 1 >= (size_t)(out - start) || (ptrdiff_t)length >= end - out)) return 0;
        copy_match(out, distance, length);
        out += length;
    }
    decoder->in = in;
    decoder->done = (size_t)(out - decoder->out);
    return 1;
}

AVX2 static int decode_avx2(Decoder *decoder, size_t wanted) { return decode_sequences(decoder, wanted); }
static int decode_portable(Decoder *decoder, size_t wanted) { return decode_sequences(decoder, wanted); }

static int next_block(Decoder *decoder) {
    size_t at = load32(decoder->source + BLOSC_HEADER + 4 * (decoder->done / decoder->block_size));
    if (at + 4 > decoder->source_size) return 0;
    size_t stored = load32(decoder->source + at), size = LEAST(decoder->block_size, decoder->size - decoder->done);
    if (stored > decoder->source_size - at - 4) return 0;
    decoder->in = decoder->source + at + 4;
    decoder->in_end = decoder->in + stored;
    decoder->block_start = decoder->done;
    decoder->block_end = decoder->done + size;
    if (stored == size) { /* Blosc keeps a block that will not shrink as it is. */
        memcpy(decoder->out + decoder->done, decoder->in, size);
        decoder->done += size;
    }
    return 1;
}

int blosc_advance(Decoder *decoder, size_t wanted) {
    if (wanted > decoder->size) return 0;
    while (decoder->done < wanted) {
        if (decoder->done == decoder->block_end && !next_block(decoder)) return 0;
        if (!(HAS_AVX2 ? decode_avx2 : decode_portable)(decoder, wanted)) return 0;
    }
    return 1;
}
