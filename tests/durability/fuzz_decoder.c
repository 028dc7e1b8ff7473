/* Feeds mutated Blosc containers to the kernel's decoders, in buffers of their exact sizes so that AddressSanitizer
 * sees the first byte out of bounds. Each sample also goes through the kernel's encoder, as rows.
 * Usage: fuzz_decoder ROUNDS (CONTAINER PLAIN)... */
#include "core.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct { uint8_t *data; size_t size; } Bytes;
static uint64_t state = 1;

static size_t below(size_t bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return bound ? (size_t)(state >> 33) % bound : 0;
}

static Bytes slurp(const char *name) {
    FILE *file = fopen(name, "rb");
    if (!file || fseek(file, 0, SEEK_END)) exit(2);
    Bytes bytes = {.size = (size_t)ftell(file)};
    rewind(file);
    if (fread(bytes.data = malloc(bytes.size), 1, bytes.size, file) != bytes.size) exit(2);
    fclose(file);
    return bytes;
}

static void store32(Bytes bytes, size_t at, size_t value) {
    uint32_t word = (uint32_t)value;
    if (at + 4 <= bytes.size) memcpy(bytes.data + at, &word, 4);
}

static Bytes mutated(Bytes seed) {
    static const size_t edges[] = {0, 1, 4, 15, 16, 20, 255, 65535, 0x7fffffff, 0x80000000, 0xfffffffc, 0xffffffff};
    Bytes copy = {.size = below(4) ? seed.size : below(2) ? below(seed.size) : seed.size - below(LEAST(seed.size, 20))};
    memcpy(copy.data = malloc(copy.size), seed.data, copy.size);
    store32(copy, 12, copy.size);
    if (copy.size >= 24 && load32(copy.data + 16) == 20) store32(copy, 20, copy.size - 24); /* its only block */
    for (size_t changes = below(4); changes && copy.size; changes--) {
        size_t place = below(8), near = below(LEAST(copy.size, 32));
        size_t at = place == 0 ? near : place == 1 ? copy.size - 1 - near : below(copy.size);
        switch (below(5)) {
        case 0: copy.data[at] ^= 1 << below(8); break;
        case 1: copy.data[at] = (uint8_t)below(256); break;
        case 2: copy.data[at] = (uint8_t)below(34); break;
        case 3: memset(copy.data + at, below(2) ? 255 : 0, below(LEAST(copy.size - at, 12)) + 1); break;
        default: store32(copy, at & ~(size_t)3, below(2) ? edges[below(12)] : copy.size - below(24));
        }
    }
    return copy;
}

/* The plain bytes, or NULL. `fill` shows up any byte of the result that the decoder did not write. */
static uint8_t *decode(Bytes source, size_t size, int in_steps, int fill) {
    Decoder decoder;
    uint8_t *out = memset(malloc(size + DECODE_SLACK), fill, size + DECODE_SLACK);
    int form = blosc_start(&decoder, source.data, source.size, out, size), sound = form != BLOSC_BAD;
    if (form == BLOSC_PLAIN) memcpy(out, source.data + BLOSC_HEADER, size);
    for (size_t wanted = 0; form == BLOSC_LZ4 && sound && wanted < size;) {
        wanted += in_steps ? 1 + below(size - wanted) : size;
        sound = blosc_advance(&decoder, wanted);
    }
    if (sound) return out;
    free(out);
    return NULL;
}

/* Whether the rows that the row decoder accepts are those of `whole`, which is NULL for a malformed chunk. */
static int rolls_alike(Bytes source, size_t size, size_t row, const uint8_t *whole, int must_accept) {
    Decoder decoder;
    Rolling rolling;
    uint8_t *out = memset(malloc(row + DECODE_SLACK), 0x5A, row + DECODE_SLACK);
    int form = blosc_start(&decoder, source.data, source.size, out, size), alike = 1;
    int going = form == BLOSC_LZ4 && rolling_start(&rolling, &decoder, row);
    for (size_t rows = 1 + below(2); going && rows <= size / row; rows += 1 + below(2))
        if ((going = rolling_advance(&rolling, rows)) && whole) alike &= !memcmp(out, whole + (rows - 1) * row, row);
    free(out);
    return alike && (going || form == BLOSC_PLAIN || !must_accept);
}

static Bytes encoded(Bytes plain, size_t row) {
    int64_t bounds[2];
    uint8_t *out = malloc(plain.size + BLOSC_HEADER + 4);
    if (!compress_frames(&(Compression){plain.data, out, bounds, 1, plain.size, row, 1 + below(row)})) exit(2);
    return (Bytes){realloc(out, bounds[1] - 4), bounds[1] - 4};
}

static long decoded, refused;

static const char *fault_in(Bytes seed, Bytes plain, size_t row, int is_ours, long rounds) {
    uint8_t *out = decode(seed, plain.size, 1, 0);
    if (!out || memcmp(out, plain.data, plain.size) || !rolls_alike(seed, plain.size, row, out, is_ours)) return "decoded wrongly";
    free(out);
    for (long round = 0; round < rounds / (long)(1 + plain.size / 4096); round++) {
        Bytes source = mutated(seed);
        uint8_t *whole = decode(source, plain.size, 0, 0), *stepped = decode(source, plain.size, 1, 0xA5);
        if (!whole != !stepped || (whole && memcmp(whole, stepped, plain.size)) || !rolls_alike(source, plain.size, row, whole, 0))
            return "two decodings differ";
        ++*(whole ? &decoded : &refused);
        free(whole), free(stepped), free(source.data);
    }
    return NULL;
}

int main(int count, char **arguments) {
    crc32c_init();
    for (int i = 2; i + 1 < count; i += 2) {
        Bytes theirs = slurp(arguments[i]), plain = slurp(arguments[i + 1]);
        size_t row = LEAST(MOST(64, plain.size / 4), UINT16_MAX);
        Bytes ours = encoded(plain, row);
        for (int is_ours = 0; is_ours < 2; is_ours++) {
            const char *fault = fault_in(is_ours ? ours : theirs, plain, row, is_ours, atol(arguments[1]) / 2);
            if (fault) return fprintf(stderr, "%s, by %s: %s\n", arguments[i], is_ours ? "the kernel" : "Blosc", fault), 1;
        }
        free(theirs.data), free(ours.data), free(plain.data);
    }
    printf("%ld %ld\n", decoded, refused);
    return 0;
}
