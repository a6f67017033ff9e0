/* Polynomials as streams of `bits`-bit coefficients, least significant bit first.
 * 64 coefficients fill `bits` words exactly, so after unrolling every shift is a constant. */
#ifndef PQWG_PACK_H
#define PQWG_PACK_H

#include "common.h"
#include "ring.h"

#define PACKED_BYTES(bits) (N * (bits) / 8)

/* Keeps the low `bits` bits of each coefficient. */
INLINE void pack(uint8_t *out, const uint16_t in[N], unsigned bits)
{
    for (int group = 0; group < N / 64; group++, in += 64) {
        uint64_t word = 0;
        _Pragma("GCC unroll 64") for (unsigned i = 0; i < 64; i++) {
            uint64_t coefficient = in[i] & ((1u << bits) - 1);
            unsigned shift = i * bits % 64;
            word |= coefficient << shift;
            if (shift + bits >= 64) {
                store64(out, word);
                out += 8;
                word = coefficient >> (64 - shift);
            }
        }
    }
}

/* Leaves junk above the low `bits` bits of each coefficient. All arithmetic here is modulo a
 * power of two, where high bits never reach low ones. */
INLINE void unpack(uint16_t out[N], const uint8_t *in, unsigned bits)
{
    for (int group = 0; group < N / 64; group++, out += 64, in += 8 * bits) {
        _Pragma("GCC unroll 64") for (unsigned i = 0; i < 64; i++) {
            /* Four coefficients share a load. The last loads move back to stay in bounds. */
            unsigned byte = i / 4 * 4 * bits / 8, last = 8 * bits - 8;
            byte = byte < last ? byte : last;
            out[i] = (uint16_t)(load64(in + byte) >> (i * bits - 8 * byte));
        }
    }
}

#endif
