/* Inner products over Z[x]/(x^256 + 1), modulo 2^16 and so modulo q and p too.
 *
 * Multiplying by a polynomial s is multiplying by the Toeplitz matrix whose diagonals are
 * (-s, s). A Toeplitz product splits into three of half the size:
 *
 *     | M  U | | x0 |   | M (x0 + x1) + (U - M) x1 |
 *     | L  M | | x1 | = | M (x0 + x1) + (L - M) x0 |
 *
 * Two such splits leave nine 64 x 64 products, done by schoolbook in vectors of LANES
 * coefficients. The secret is split once for all of its uses, and the parts of an inner product
 * are summed before they are joined. */
#ifndef PQWG_RING_H
#define PQWG_RING_H

#include "common.h"

enum { N = 256, RANK = 3, LEAF = 64, LEAVES = 9 };

typedef uint16_t lanes __attribute__((vector_size(2 * LANES)));

typedef struct {
    _Alignas(64) uint16_t at[RANK][N];
} poly_vector;

/* Entry (i, j) of an n x n Toeplitz matrix is element n + i - j of its 2n diagonals. */
typedef struct {
    _Alignas(64) uint16_t diagonals[RANK][LEAVES][2 * LEAF];
} multiplier;

/* From 2n diagonals to those of M, U - M and L - M. */
INLINE void split_matrix(uint16_t *restrict parts, const uint16_t *restrict whole, int n)
{
    for (int i = 0; i < n; i++) {
        uint16_t middle = whole[n / 2 + i];
        parts[i] = middle;
        parts[n + i] = (uint16_t)(whole[i] - middle);
        parts[2 * n + i] = (uint16_t)(whole[n + i] - middle);
    }
}

/* From 2 * half coefficients to x0 + x1, x1 and x0. */
INLINE void split_vector(uint16_t *restrict parts, const uint16_t *restrict whole, int half)
{
    for (int i = 0; i < half; i++) {
        parts[i] = (uint16_t)(whole[i] + whole[half + i]);
        parts[half + i] = whole[half + i];
        parts[2 * half + i] = whole[i];
    }
}

INLINE void join(uint16_t *restrict whole, const uint16_t *restrict parts, int half)
{
    for (int i = 0; i < half; i++) {
        whole[i] = (uint16_t)(parts[i] + parts[half + i]);
        whole[half + i] = (uint16_t)(parts[i] + parts[2 * half + i]);
    }
}

OUTLINE void make_multiplier(multiplier *out, const poly_vector *s)
{
    for (int k = 0; k < RANK; k++) {
        _Alignas(64) uint16_t whole[2 * N], halves[3 * N];
        for (int i = 0; i < N; i++) {
            whole[i] = (uint16_t)-s->at[k][i];
            whole[N + i] = s->at[k][i];
        }
        split_matrix(halves, whole, N);
        for (int part = 0; part < 3; part++)
            split_matrix((uint16_t *)out->diagonals[k] + 6 * LEAF * part, halves + N * part, N / 2);
    }
}

/* sum += matrix * x. Columns LANES apart are taken together, since they share their windows. */
INLINE void add_leaf_product(uint16_t sum[LEAF], const uint16_t *diagonals, const uint16_t *x)
{
    enum { VECTORS = LEAF / LANES };
    lanes rows[VECTORS];
    UNROLL for (int row = 0; row < VECTORS; row++)
        memcpy(&rows[row], sum + row * LANES, sizeof(lanes));
    _Pragma("GCC unroll 1") for (int j = 0; j < LANES; j++) {
        UNROLL for (int column = 0; column < VECTORS; column++) {
            UNROLL for (int row = 0; row < VECTORS; row++) {
                lanes window;
                memcpy(&window, diagonals + LEAF + (row - column) * LANES - j, sizeof window);
                rows[row] += window * x[column * LANES + j];
            }
        }
    }
    UNROLL for (int row = 0; row < VECTORS; row++)
        memcpy(sum + row * LANES, &rows[row], sizeof(lanes));
}

OUTLINE void inner_product(uint16_t out[N], const poly_vector *a, const multiplier *s)
{
    _Alignas(64) uint16_t sums[LEAVES * LEAF] = {0}, leaves[LEAVES * LEAF], halves[3 * N / 2];
    for (int k = 0; k < RANK; k++) {
        split_vector(halves, a->at[k], N / 2);
        for (int part = 0; part < 3; part++)
            split_vector(leaves + 3 * LEAF * part, halves + N / 2 * part, LEAF);
        for (int leaf = 0; leaf < LEAVES; leaf++)
            add_leaf_product(sums + LEAF * leaf, s->diagonals[k][leaf], leaves + LEAF * leaf);
    }
    for (int part = 0; part < 3; part++)
        join(halves + N / 2 * part, sums + 3 * LEAF * part, LEAF);
    join(out, halves, N / 2);
}

#endif
