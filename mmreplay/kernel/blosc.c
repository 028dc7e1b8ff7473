/* A resumable decoder for Blosc containers of unshuffled LZ4 blocks. It trusts no byte of its input. */
#include "lz4.h"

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
