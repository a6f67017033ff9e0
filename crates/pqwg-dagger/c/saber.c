/* Saber's public-key encryption at rank 3, and the KEM that Dagger makes of it.
 *
 * The build compiles this file once for each instruction set, and defines:
 *   P_BITS, T_BITS   log2 of the moduli p and T: 9 and 3 for Dagger, 10 and 4 for Saber
 *   LANES            16-bit lanes in a vector
 *   KERNEL           the name of the one exported symbol, a table of functions
 *
 * Every branch and index depends on loop counters alone. */

#include "common.h"
#include "keccak.h"
#include "pack.h"
#include "ring.h"

enum {
    Q_BITS = 13,
    H1 = 1 << (Q_BITS - P_BITS - 1),
    H2 = (1 << (P_BITS - 2)) - (1 << (P_BITS - T_BITS - 1)) + H1,
    SEED_BYTES = 32,
    VECTOR_BYTES = RANK * PACKED_BYTES(P_BITS),
    /* A secret key is one byte of SHAKE128 for each coefficient. */
    SECRET_BYTES = RANK * N,
};

/* A coefficient is popcount(low nibble) - popcount(high nibble). */
OUTLINE void load_secret(multiplier *out, const uint8_t secret[SECRET_BYTES])
{
    poly_vector s;
    for (int k = 0; k < RANK; k++) {
        for (int i = 0; i < N; i++) {
            uint16_t byte = secret[k * N + i];
            uint16_t pairs = (uint16_t)((byte & 0x55) + (byte >> 1 & 0x55));
            uint16_t nibbles = (uint16_t)((pairs & 0x33) + (pairs >> 2 & 0x33));
            s.at[k][i] = (uint16_t)((nibbles & 15) - (nibbles >> 4));
        }
    }
    make_multiplier(out, &s);
}

/* Packs the product of A(seed), or its transpose, with s, rounded from q to p. */
OUTLINE void round_product(uint8_t *out, const uint8_t *seed, int transpose, const multiplier *s)
{
    uint8_t matrix[RANK * RANK * PACKED_BYTES(Q_BITS)];
    shake128(matrix, sizeof matrix, seed);
    for (int row = 0; row < RANK; row++) {
        poly_vector a;
        _Alignas(64) uint16_t b[N];
        for (int k = 0; k < RANK; k++) {
            int entry = transpose ? k * RANK + row : row * RANK + k;
            unpack(a.at[k], matrix + entry * PACKED_BYTES(Q_BITS), Q_BITS);
        }
        inner_product(b, &a, s);
        for (int i = 0; i < N; i++)
            b[i] = (uint16_t)(b[i] + H1) >> (Q_BITS - P_BITS);
        pack(out + row * PACKED_BYTES(P_BITS), b, P_BITS);
    }
}

/* The inner product of s with a packed vector: what both sides nearly agree on. */
OUTLINE void agree(uint16_t v[N], const uint8_t packed[VECTOR_BYTES], const multiplier *s)
{
    poly_vector b;
    for (int k = 0; k < RANK; k++)
        unpack(b.at[k], packed + k * PACKED_BYTES(P_BITS), P_BITS);
    inner_product(v, &b, s);
}

OUTLINE void make_keys(uint8_t *public_key, uint8_t *secret, const uint8_t coins[2 * SEED_BYTES])
{
    multiplier s;
    shake128(secret, SECRET_BYTES, coins + SEED_BYTES);
    load_secret(&s, secret);
    round_product(public_key, coins, 1, &s);
    memcpy(public_key + VECTOR_BYTES, coins, SEED_BYTES);
}

OUTLINE void encrypt(uint8_t *ciphertext, const uint8_t *public_key, const uint8_t *message,
                     const uint8_t *seed)
{
    uint8_t secret[SECRET_BYTES];
    multiplier s;
    _Alignas(64) uint16_t v[N], bits[N];
    shake128(secret, SECRET_BYTES, seed);
    load_secret(&s, secret);
    round_product(ciphertext, public_key + VECTOR_BYTES, 0, &s);
    agree(v, public_key, &s);
    unpack(bits, message, 1);
    for (int i = 0; i < N; i++)
        v[i] = (uint16_t)(v[i] + H1 - (bits[i] << (P_BITS - 1))) >> (P_BITS - T_BITS);
    pack(ciphertext + VECTOR_BYTES, v, T_BITS);
}

OUTLINE void decrypt(uint8_t *message, const uint8_t *secret, const uint8_t *ciphertext)
{
    multiplier s;
    _Alignas(64) uint16_t v[N], c[N];
    load_secret(&s, secret);
    agree(v, ciphertext, &s);
    unpack(c, ciphertext + VECTOR_BYTES, T_BITS);
    for (int i = 0; i < N; i++)
        v[i] = (uint16_t)(v[i] + H2 - (c[i] << (P_BITS - T_BITS))) >> (P_BITS - 1);
    pack(message, v, 1);
}

OUTLINE void make_ciphertext(uint8_t *ciphertext, uint8_t *key, const uint8_t *public_key,
                             const uint8_t *coins)
{
    uint8_t message_and_seed[2 * SEED_BYTES];
    sha3_512(message_and_seed, coins);
    encrypt(ciphertext, public_key, message_and_seed, message_and_seed + SEED_BYTES);
    sha3_256(key, message_and_seed);
}

OUTLINE void recover_key(uint8_t *key, const uint8_t *secret, const uint8_t *ciphertext)
{
    uint8_t message[SEED_BYTES];
    decrypt(message, secret, ciphertext);
    sha3_256(key, message);
}

/* Overwrites the frames of the call that has just returned. Unlike wiping named variables, this
 * also reaches spilled registers. A test checks that it goes deep enough. */
OUTLINE void wipe_stack(void)
{
    uint64_t frames[3 * 1024];
    memset(frames, 0, sizeof frames);
    BARRIER(frames);
}

/* The barrier forbids a tail call, which would start the wipe from another depth. */
#define THEN_WIPE(call) do { call; wipe_stack(); BARRIER(0); } while (0)

static void keygen(uint8_t *public_key, uint8_t *secret, const uint8_t *coins)
{
    THEN_WIPE(make_keys(public_key, secret, coins));
}

static void encapsulate(uint8_t *ciphertext, uint8_t *key, const uint8_t *public_key,
                        const uint8_t *coins)
{
    THEN_WIPE(make_ciphertext(ciphertext, key, public_key, coins));
}

static void decapsulate(uint8_t *key, const uint8_t *secret, const uint8_t *ciphertext)
{
    THEN_WIPE(recover_key(key, secret, ciphertext));
}

/* Mirrors `Functions` in src/kernel.rs. */
const struct {
    void (*keygen)(uint8_t *, uint8_t *, const uint8_t *);
    void (*encapsulate)(uint8_t *, uint8_t *, const uint8_t *, const uint8_t *);
    void (*decapsulate)(uint8_t *, const uint8_t *, const uint8_t *);
} KERNEL = {keygen, encapsulate, decapsulate};
