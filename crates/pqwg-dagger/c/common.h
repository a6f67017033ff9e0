/* Compiler directives and little-endian words. GCC and Clang are supported. */
#ifndef PQWG_COMMON_H
#define PQWG_COMMON_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

/* Makes the compiler assume that the memory at `pointer` is read and written here. */
#define BARRIER(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

INLINE uint64_t little_endian(uint64_t word)
{
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    return __builtin_bswap64(word);
#else
    return word;
#endif
}

INLINE uint64_t load64(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return little_endian(word);
}

INLINE void store64(uint8_t *bytes, uint64_t word)
{
    word = little_endian(word);
    memcpy(bytes, &word, sizeof word);
}

#endif
