/* CRC-32C, with the processor's instruction where there is one. */
#include "core.h"

#define POLYNOMIAL 0x82F63B78u
#define STRIPE 256

static uint32_t byte_table[256];
static uint32_t skip_table[4][256]; /* the effect of STRIPE zero bytes on each byte of the register */

static uint32_t by_table(uint32_t crc, const uint8_t *data, size_t size) {
    while (size--) crc = byte_table[(crc ^ *data++) & 255] ^ (crc >> 8);
    return crc;
}

void crc32c_init(void) {
    static const uint8_t zeros[STRIPE];
    for (uint32_t value = 0; value < 256; value++) {
        uint32_t crc = value;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? POLYNOMIAL : 0);
        byte_table[value] = crc;
    }
    for (int place = 0; place < 4; place++)
        for (uint32_t value = 0; value < 256; value++)
            skip_table[place][value] = by_table(value << (8 * place), zeros, STRIPE);
}

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define HAS_HARDWARE __builtin_cpu_supports("sse4.2")
#define STEP(crc, p) (uint32_t) _mm_crc32_u64(crc, (uint64_t)load64(p))
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define HARDWARE
#define HAS_HARDWARE 1
#define STEP(crc, p) __crc32cd(crc, (uint64_t)load64(p))
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE __attribute__((target("+crc")))
#define HAS_HARDWARE (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define STEP(crc, p) __crc32cd(crc, (uint64_t)load64(p))
#endif

#ifdef HARDWARE
INLINE uint32_t skip(uint32_t crc) {
    return skip_table[0][crc & 255] ^ skip_table[1][(crc >> 8) & 255] ^ skip_table[2][(crc >> 16) & 255] ^
           skip_table[3][crc >> 24];
}

/* The instruction takes three cycles but can start every cycle, so three stripes run side by side. */
HARDWARE static uint32_t by_instruction(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 3 * STRIPE; data += 3 * STRIPE, size -= 3 * STRIPE) {
        uint32_t second = 0, third = 0;
        for (size_t at = 0; at < STRIPE; at += 8) {
            crc = STEP(crc, data + at);
            second = STEP(second, data + STRIPE + at);
            third = STEP(third, data + 2 * STRIPE + at);
        }
        crc = skip(skip(crc) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = STEP(crc, data);
    return by_table(crc, data, size);
}
#endif

uint32_t crc32c(const uint8_t *data, size_t size) {
#ifdef HARDWARE
    if (HAS_HARDWARE) return ~by_instruction(~0u, data, size);
#endif
    return ~by_table(~0u, data, size);
}
