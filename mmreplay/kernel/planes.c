/* Copying frames: into and out of stacks whose frames alternate, as in channel-last images, and past the cache. */
#include "core.h"

INLINE void weave(uint8_t *restrict to, const uint8_t *restrict from, size_t outer, size_t count, size_t inner, int join) {
    for (size_t i = 0; i < outer; i++)
        for (size_t frame = 0; frame < count; frame++) {
            size_t stacked = (i * count + frame) * inner, apart = (frame * outer + i) * inner;
            if (inner == 1) to[join ? stacked : apart] = from[join ? apart : stacked];
            else memcpy(to + (join ? stacked : apart), from + (join ? apart : stacked), inner);
        }
}

/* Constant sizes let the compiler turn the common layouts into shuffles. */
INLINE void weave_any(uint8_t *to, const uint8_t *from, size_t outer, size_t count, size_t inner, int join) {
    if (inner == 1 && count == 8) weave(to, from, outer, 8, 1, join);
    else if (inner == 1 && count == 1) memcpy(to, from, outer);
    else if (inner == 1 && count == 4) weave(to, from, outer, 4, 1, join);
    else if (inner == 1 && count == 3) weave(to, from, outer, 3, 1, join);
    else if (inner == 1 && count == 2) weave(to, from, outer, 2, 1, join);
    else if (inner == 1) weave(to, from, outer, count, 1, join);
    else if (inner == 3) weave(to, from, outer, count, 3, join);
    else if (inner == 4) weave(to, from, outer, count, 4, join);
    else weave(to, from, outer, count, inner, join);
}

AVX2 static void join_avx2(uint8_t *to, const uint8_t *from, size_t outer, size_t count, size_t inner) {
    weave_any(to, from, outer, count, inner, 1);
}

AVX2 static void split_avx2(uint8_t *to, const uint8_t *from, size_t outer, size_t count, size_t inner) {
    weave_any(to, from, outer, count, inner, 0);
}

void interleave(uint8_t *stack, const uint8_t *frames, size_t outer, size_t count, size_t inner) {
    if (HAS_AVX2) join_avx2(stack, frames, outer, count, inner);
    else weave_any(stack, frames, outer, count, inner, 1);
}

void deinterleave(uint8_t *frames, const uint8_t *stack, size_t outer, size_t count, size_t inner) {
    if (HAS_AVX2) split_avx2(frames, stack, outer, count, inner);
    else weave_any(frames, stack, outer, count, inner, 0);
}

#if defined(__x86_64__)
#include <immintrin.h>

AVX2 void stream(uint8_t *to, const uint8_t *from, size_t size) {
    size_t at = -(uintptr_t)to & 63;
    memcpy(to, from, at);
    for (; at + 64 <= size; at += 64) {
        _mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i *)(from + at)));
        _mm256_stream_si256((__m256i *)(to + at + 32), _mm256_loadu_si256((const __m256i *)(from + at + 32)));
    }
    memcpy(to + at, from + at, size - at);
}

void end_streams(void) { _mm_sfence(); }
#else
void stream(uint8_t *to, const uint8_t *from, size_t size) { memcpy(to, from, size); }
void end_streams(void) {}
#endif
