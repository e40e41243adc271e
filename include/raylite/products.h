/* Products of small float matrices with AVX-512.
 *
 * A policy's layers are so small that BLAS spends as long on packing them as on multiplying, and
 * in a virtual machine OpenBLAS often takes its AVX2 code. These read the operands where they lie,
 * and keep a tile of 4 by 4 vectors in registers. Call them only if rl_has_products(). */
#ifndef RAYLITE_PRODUCTS_H
#define RAYLITE_PRODUCTS_H

#include <stddef.h>

typedef struct {
    float *data;
    ptrdiff_t rows, columns;
    ptrdiff_t down, across; /* Strides, in floats. */
} rl_matrix;

#if defined(__x86_64__)
#include <immintrin.h>

#define RL_AVX512 __attribute__((target("avx512f")))
#define RL_TILE RL_AVX512 __attribute__((always_inline)) static inline
#define RL_UPTO(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < (count); i++)

static inline int rl_has_products(void) { return __builtin_cpu_supports("avx512f"); }

static inline __mmask16 rl_first(ptrdiff_t count) {
    return count >= 16 ? 0xffff : (__mmask16)((1u << count) - 1);
}

/* `height` rows and `width` vectors of rl_product. Only a lone vector may be a partial one. */
RL_TILE void rl_product_tile(rl_matrix a, rl_matrix b, const float *tanhs, rl_matrix out,
                             ptrdiff_t row, ptrdiff_t column, int height, int width) {
    __mmask16 mask = width > 1 ? 0xffff : rl_first(out.columns - column);
    __m512 sums[4][4], right[4];
    RL_UPTO(r, height) RL_UPTO(v, width) sums[r][v] = _mm512_setzero_ps();
    for (ptrdiff_t k = 0; k < a.columns; k++) {
        RL_UPTO(v, width) {
            right[v] = _mm512_maskz_loadu_ps(mask, b.data + k * b.down + column + 16 * v);
        }
        RL_UPTO(r, height) {
            __m512 left = _mm512_set1_ps(a.data[(row + r) * a.down + k * a.across]);
            RL_UPTO(v, width) sums[r][v] = _mm512_fmadd_ps(left, right[v], sums[r][v]);
        }
    }
    RL_UPTO(r, height) RL_UPTO(v, width) {
        ptrdiff_t at = (row + r) * out.down + column + 16 * v;
        if (tanhs) {
            __m512 value = _mm512_maskz_loadu_ps(mask, tanhs + at);
            sums[r][v] = _mm512_fnmadd_ps(_mm512_mul_ps(value, value), sums[r][v], sums[r][v]);
        }
        _mm512_mask_storeu_ps(out.data + at, mask, sums[r][v]);
    }
}

/* out = a b. The rows of b and of out are contiguous. Unless `tanhs` is NULL, it is laid out as
 * out is, and each result is multiplied by the slope of tanh where tanh has that value. */
RL_AVX512 static void rl_product(rl_matrix a, rl_matrix b, const float *tanhs, rl_matrix out) {
    ptrdiff_t row, column = 0, rows = out.rows, fours = rows & ~3;
    for (; column + 64 <= out.columns; column += 64) {
        for (row = 0; row < fours; row += 4) rl_product_tile(a, b, tanhs, out, row, column, 4, 4);
        for (; row < rows; row++) rl_product_tile(a, b, tanhs, out, row, column, 1, 4);
    }
    for (; column < out.columns; column += 16) {
        for (row = 0; row < fours; row += 4) rl_product_tile(a, b, tanhs, out, row, column, 4, 1);
        for (; row < rows; row++) rl_product_tile(a, b, tanhs, out, row, column, 1, 1);
    }
}

/* The sums of the lanes of four vectors. */
RL_TILE __m128 rl_totals(const __m512 *v) {
    __m512 low = _mm512_add_ps(_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
    __m512 high = _mm512_add_ps(_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
    __m512 x = _mm512_shuffle_ps(low, high, 0x44);
    x = _mm512_add_ps(x, _mm512_shuffle_ps(low, high, 0xee));
    x = _mm512_add_ps(x, _mm512_shuffle_f32x4(x, x, 0x4e));
    return _mm512_castps512_ps128(_mm512_add_ps(x, _mm512_shuffle_f32x4(x, x, 0xb1)));
}

RL_TILE void rl_dots_step(rl_matrix a, rl_matrix b, const float *from_a, const float *from_b,
                          __m512 sums[4][4], __mmask16 mask, int height, int width) {
    __m512 right[4];
    RL_UPTO(c, width) right[c] = _mm512_maskz_loadu_ps(mask, from_b + c * b.down);
    RL_UPTO(r, height) {
        __m512 left = _mm512_maskz_loadu_ps(mask, from_a + r * a.down);
        RL_UPTO(c, width) sums[r][c] = _mm512_fmadd_ps(left, right[c], sums[r][c]);
    }
}

RL_TILE void rl_dots_tile(rl_matrix a, rl_matrix b, rl_matrix out, ptrdiff_t row, ptrdiff_t column,
                          int height, int width) {
    const float *from_a = a.data + row * a.down, *from_b = b.data + column * b.down;
    __m512 sums[4][4];
    ptrdiff_t k = 0;
    RL_UPTO(r, height) RL_UPTO(c, 4) sums[r][c] = _mm512_setzero_ps();
    for (; k + 16 <= a.columns; k += 16) {
        rl_dots_step(a, b, from_a + k, from_b + k, sums, 0xffff, height, width);
    }
    if (k < a.columns) {
        rl_dots_step(a, b, from_a + k, from_b + k, sums, rl_first(a.columns - k), height, width);
    }
    RL_UPTO(r, height) {
        float *target = out.data + (row + r) * out.down + column;
        if (width == 4) _mm_storeu_ps(target, rl_totals(sums[r]));
        else _mm_store_ss(target, rl_totals(sums[r]));
    }
}

/* out = a times the transpose of b. The rows of all three are contiguous. */
RL_AVX512 static void rl_dots(rl_matrix a, rl_matrix b, rl_matrix out) {
    ptrdiff_t row = 0, column;
    for (; row + 4 <= out.rows; row += 4) {
        for (column = 0; column + 4 <= out.columns; column += 4) {
            rl_dots_tile(a, b, out, row, column, 4, 4);
        }
        for (; column < out.columns; column++) rl_dots_tile(a, b, out, row, column, 4, 1);
    }
    for (; row < out.rows; row++) {
        for (column = 0; column + 4 <= out.columns; column += 4) {
            rl_dots_tile(a, b, out, row, column, 1, 4);
        }
        for (; column < out.columns; column++) rl_dots_tile(a, b, out, row, column, 1, 1);
    }
}

#else

static inline int rl_has_products(void) { return 0; }
static inline void rl_product(rl_matrix a, rl_matrix b, const float *tanhs, rl_matrix out) {}
static inline void rl_dots(rl_matrix a, rl_matrix b, rl_matrix out) {}

#endif
#endif
