/* Replays a list of tensor operations. program.py writes the list; library.py defines FORMULAS.
 * Threads split an operation's outputs and never a sum, so results do not depend on their number. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
enum { AXES = 8, OPERANDS = 7, CHUNK = 1024, NARROW = 8, AHEAD = 16, ROWS = 6, DEPTH = 128, PANEL = LANES * VECTORS };
enum { FLOAT, BOOL, LONG };
enum { PRODUCT = -1, SUM = -2, MAX = -3, MIN = -4, ARGMAX = -5, TAKE = -6, ADD_AT = -7 };

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef struct { char *data; int64_t type, axes, size[AXES], stride[AXES]; } Operand;
/* Work is `pieces` independent pieces; x[0] is the output. */
typedef struct { int64_t kind, pieces, threaded, n[4]; Operand x[OPERANDS]; } Instruction;
/* What the list holds: which instruction, and where its operands are this time. */
typedef struct { int64_t layout; struct { int64_t base, offset; } at[OPERANDS]; } Entry;

#define INLINE static inline __attribute__((always_inline))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

/* ---- Functions of one number, written without branches or calls so that loops vectorise. */

INLINE float from_bits(int32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE int32_t to_bits(float x) { int32_t bits; memcpy(&bits, &x, 4); return bits; }
INLINE float larger(float a, float b) { return (a > b) | (a != a) ? a : b; }
INLINE float smaller(float a, float b) { return (a < b) | (a != a) ? a : b; }

/* 2^k e^r with |r| <= log(2) / 2, and e^r by its series. */
INLINE float exponential(float x) {
    float shifted = x * 1.44269504f + 12582912.f, k = shifted - 12582912.f;
    float r = x - k * 0.693359375f + k * 2.12194440e-4f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)));
    float y = series * from_bits((int32_t)((uint32_t)(to_bits(shifted) + 127) << 23));
    y = x < -87.f ? 0.f : y;
    return x > 88.3f ? INFINITY : y;
}

/* k log(2) + log(m) with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)) by its series. */
INLINE float logarithm(float x) {
    int32_t k = (int32_t)((uint32_t)to_bits(x) - 0x3f3504f3u) >> 23;
    float m = from_bits((int32_t)((uint32_t)to_bits(x) - ((uint32_t)k << 23)));
    float s = (m - 1) / (m + 1), q = s * s;
    float y = k * 0.693147181f + 2 * s * (1 + q * (1 / 3.f + q * (0.2f + q * (1 / 7.f + q / 9))));
    y = x < INFINITY ? y : x;
    y = x == 0 ? -INFINITY : y;
    return x < 0 ? NAN : y;
}

/* log(1 + x), corrected for the digits that the sum loses. */
INLINE float logarithm_1p(float x) { float u = 1 + x; return logarithm(u) + (x - (u - 1)) / u; }
INLINE float logistic(float x) { return 1 / (1 + exponential(-x)); }

/* ---- Elementwise operations, a chunk at a time. */

INLINE int is_dense(const Operand *x) { return x->type == FLOAT && x->axes == 1 && x->stride[0] == 1; }

/* Copy entries [start, start + n) of a strided operand to floats, or back from them. */
INLINE void transfer(const Operand *x, int64_t start, int64_t n, float *restrict values, int store) {
    int64_t index[AXES], at = 0, last = x->axes - 1, step = x->stride[last];
    if (x->type == FLOAT && last == 1 && x->size[1] <= NARROW) {
        /* Rows this short are not worth a loop each, so go by columns. */
        int64_t width = x->size[1], down = x->stride[0];
        for (int64_t first = 0; first < width; first++) {
            float *entry = (float *)x->data + (start + first) / width * down + (start + first) % width * step;
            if (store) for (int64_t i = first; i < n; i += width, entry += down) *entry = values[i];
            else for (int64_t i = first; i < n; i += width, entry += down) values[i] = *entry;
        }
        return;
    }
    for (int64_t axis = last; axis >= 0; axis--) {
        index[axis] = start % x->size[axis];
        start /= x->size[axis];
        at += index[axis] * x->stride[axis];
    }
    for (;;) {
        int64_t run = LEAST(n, x->size[last] - index[last]);
#define EACH(statement) { \
        if (step == 1) for (int64_t i = 0; i < run; i++) { int64_t j = at + i; statement; } \
        else if (step == 0) for (int64_t i = 0; i < run; i++) { int64_t j = at; statement; } \
        else for (int64_t i = 0; i < run; i++) { int64_t j = at + i * step; statement; } }
        if (store && x->type == FLOAT) EACH(((float *)x->data)[j] = values[i])
        else if (store) EACH(x->data[j] = values[i] != 0)
        else if (x->type == FLOAT) EACH(values[i] = ((float *)x->data)[j])
        else if (x->type == BOOL) EACH(values[i] = x->data[j])
        else EACH(values[i] = ((int64_t *)x->data)[j])
        if (!(n -= run)) return;
        values += run, at += run * step, index[last] += run;
        for (int64_t axis = last; index[axis] == x->size[axis]; index[--axis]++) {
            at += x->stride[axis - 1] - x->size[axis] * x->stride[axis];
            index[axis] = 0;
        }
    }
}

static void elementwise(const Instruction *op, int64_t first, int64_t end) {
    float buffers[OPERANDS][CHUNK] __attribute__((aligned(64))), *at[OPERANDS];
    for (int k = 0; k < OPERANDS; k++) at[k] = buffers[k];
    for (int64_t piece = first; piece < end; piece++) {
        int64_t start = piece * CHUNK, n = LEAST(CHUNK, op->n[0] - start);
        for (int k = 0; k < op->n[1]; k++) {
            const Operand *x = &op->x[k];
            int repeats = piece > first && x->axes == 1 && x->stride[0] == 0;
            if (is_dense(x)) at[k] = (float *)x->data + start;
            else if (k && !repeats) transfer(x, start, n, at[k], 0);
        }
#define FORMULA(kind, expression) case kind: \
        _Pragma("omp simd") for (int64_t i = 0; i < n; i++) { \
            float a = at[1][i], b = at[2][i], c = at[3][i], d = at[4][i], e = at[5][i], f = at[6][i]; \
            at[0][i] = expression; \
        } break;
        switch (op->kind) { FORMULAS }
        if (!is_dense(&op->x[0])) transfer(&op->x[0], start, n, at[0], 1);
    }
}

/* ---- Reductions and indexing along the middle axis of a dense [outer, n, inner]. */

static void reduce(const Instruction *op, int64_t first, int64_t end) {
    int64_t n = op->n[1], inner = op->n[2];
    for (int64_t outer = first; outer < end; outer++) {
        const float *restrict x = (float *)op->x[1].data + outer * n * inner;
        float *restrict y = (float *)op->x[0].data + outer * inner;
        if (op->kind == ARGMAX) {
            for (int64_t j = 0; j < inner; j++) {
                int64_t best = 0;
                float top = x[j];
                for (int64_t i = 1; i < n; i++) {
                    best = x[i * inner + j] > top ? i : best;
                    top = x[i * inner + j] > top ? x[i * inner + j] : top;
                }
                ((int64_t *)op->x[0].data)[outer * inner + j] = best;
            }
        } else if (op->kind == SUM && inner < LANES) {
            for (int64_t j = 0; j < inner; j++) {
                double total = 0;
                if (inner == 1 && n >= LANES) {
                    _Pragma("omp simd reduction(+:total)") for (int64_t i = 0; i < n; i++) total += x[i];
                } else for (int64_t i = 0; i < n; i++) total += x[i * inner + j];
                y[j] = total;
            }
        } else if (inner == 1) {
            float best = x[0];
            for (int64_t i = 1; i < n; i++) best = op->kind == MAX ? larger(best, x[i]) : smaller(best, x[i]);
            y[0] = best;
        } else {
            memcpy(y, x, inner * sizeof *y);
            for (const float *row = x + inner; row < x + n * inner; row += inner) {
                if (op->kind == SUM) for (int64_t j = 0; j < inner; j++) y[j] += row[j];
                else for (int64_t j = 0; j < inner; j++) y[j] = (op->kind == MAX ? larger : smaller)(y[j], row[j]);
            }
        }
    }
}

/* For a short row a call of memcpy costs more than the copy; two that may overlap are inlined. */
INLINE void copy_row(char *to, const char *from, int64_t bytes) {
#define ENDS(size) else if (bytes >= size) memcpy(to, from, size), memcpy(to + bytes - size, from + bytes - size, size);
    if (bytes > 32) memcpy(to, from, bytes);
    ENDS(16) ENDS(8) ENDS(4) ENDS(2) ENDS(1)
}

/* n = {outer, rows of the whole, bytes in a row, indices}; a piece is one row of the part.
 * Returns 1 for an index out of range. */
static int index_rows(const Instruction *op, int64_t first, int64_t end) {
    int64_t rows = op->n[1], bytes = op->n[2], count = op->n[3], take = op->kind == TAKE;
    const int64_t *indices = (int64_t *)op->x[2].data;
    char *to = op->x[0].data, *from = op->x[1].data;
    for (int64_t piece = first, outer = first / count, i = first % count; piece < end; piece++) {
        if (indices[i] < 0 || indices[i] >= rows) return 1;
        int64_t whole = (outer * rows + indices[i]) * bytes, part = piece * bytes;
        if (i + AHEAD < count) {
            const char *later = from + (outer * rows + indices[i + AHEAD]) * bytes;
            for (int64_t line = 0; take && line < LEAST(bytes, 512); line += 64) __builtin_prefetch(later + line);
        }
        if (take) copy_row(to + part, from + whole, bytes);
        else for (int64_t j = 0; j < bytes / 4; j++) ((float *)(to + whole))[j] += ((float *)(from + part))[j];
        if (++i == count) i = 0, outer++;
    }
    return 0;
}

/* ---- Matrix products: x[0] = x[1] x[2] + x[3], each [batch, rows, columns] with any strides. */

/* ROWS rows of the result stay in registers while `depth` terms are added to them. */
INLINE void tile(const float *a[ROWS], int64_t step, const float *panel, int64_t depth,
                 const float *from[ROWS], float *to[ROWS], const int vectors) {
    vector sums[ROWS][VECTORS];
#define CELLS _Pragma("GCC unroll 8") for (int i = 0; i < ROWS; i++) \
              _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++)
    CELLS sums[i][v] = ((const vector *)from[i])[v];
    for (int64_t k = 0; k < depth; k++, panel += PANEL) {
        CELLS sums[i][v] += a[i][k * step] * ((const vector *)panel)[v];
    }
    CELLS ((vector *)to[i])[v] = sums[i][v];
}

static void product(const Instruction *op, int64_t first, int64_t end) {
    const Operand *out = &op->x[0], *left = &op->x[1], *right = &op->x[2], *bias = &op->x[3];
    int64_t rows = out->size[1], columns = out->size[2], inner = left->size[2];
    int64_t tiles = (rows + ROWS - 1) / ROWS;
    float panel[DEPTH * PANEL] __attribute__((aligned(64))), edge[ROWS][PANEL] = {{0}};
#define AT(x, i, j) ((float *)(x)->data + batch * (x)->stride[0] + (i) * (x)->stride[1] + (j) * (x)->stride[2])
    for (int64_t batch = first / tiles; batch * tiles < end; batch++)
    for (int64_t column = 0; column < columns; column += PANEL)
    for (int64_t term = 0; term < inner; term += DEPTH) {
        int64_t width = LEAST(PANEL, columns - column), depth = LEAST(DEPTH, inner - term);
        int vectors = width <= LANES ? 1 : width <= 2 * LANES ? 2 : VECTORS;
        int ragged = width != vectors * LANES;
        if (ragged) memset(panel, 0, depth * PANEL * sizeof *panel);
        for (int64_t k = 0; k < depth; k++) {
            const float *row = AT(right, term + k, column);
            if (right->stride[2] == 1 && width == PANEL) memcpy(panel + k * PANEL, row, sizeof edge[0]);
            else for (int64_t j = 0; j < width; j++) panel[k * PANEL + j] = row[j * right->stride[2]];
        }
        const Operand *start = term ? out : bias;
        int same_start = start->stride[1] == 0;
        float shared[PANEL] = {0};
        if (same_start) for (int64_t j = 0; j < width; j++) shared[j] = *AT(start, 0, column + j);
        int64_t top = first > batch * tiles ? (first - batch * tiles) * ROWS : 0;
        for (; top < LEAST(rows, (end - batch * tiles) * ROWS); top += ROWS) {
            const float *a[ROWS], *from[ROWS];
            float *to[ROWS];
            int64_t height = LEAST(ROWS, rows - top);
            for (int i = 0; i < ROWS; i++) {
                int64_t row = top + LEAST(i, height - 1);
                a[i] = AT(left, row, term);
                to[i] = ragged || i >= height ? edge[i] : AT(out, row, column);
                if (same_start) from[i] = shared;
                else if (!ragged && start->stride[2] == 1) from[i] = AT(start, row, column);
                else {
                    for (int64_t j = 0; j < width; j++) edge[i][j] = *AT(start, row, column + j);
                    from[i] = edge[i];
                }
            }
            if (vectors == 1) tile(a, left->stride[2], panel, depth, from, to, 1);
            else if (vectors == 2) tile(a, left->stride[2], panel, depth, from, to, 2);
            else tile(a, left->stride[2], panel, depth, from, to, VECTORS);
            if (ragged) for (int i = 0; i < height; i++) {
                float *row = AT(out, top + i, column);
                for (int64_t j = 0; j < width; j++) row[j] = edge[i][j];
            }
        }
    }
}

static int perform(const Instruction *op, int64_t first, int64_t end) {
    if (op->kind <= TAKE) return index_rows(op, first, end);
    if (op->kind >= 0) elementwise(op, first, end);
    else if (op->kind == PRODUCT) product(op, first, end);
    else reduce(op, first, end);
    return 0;
}

int replay(Instruction *layouts, char *const *bases, const Entry *entry, int64_t count, int64_t threads) {
    int failed = 0;
    for (; count-- && !failed; entry++) {
        Instruction *op = layouts + entry->layout;
        for (int k = 0; k < OPERANDS; k++) op->x[k].data = bases[entry->at[k].base] + entry->at[k].offset;
        if (threads == 1 || !op->threaded) failed = perform(op, 0, op->pieces);
        else {
#pragma omp parallel for num_threads(threads) schedule(static) reduction(| : failed)
            for (int64_t t = 0; t < threads; t++)
                failed |= perform(op, op->pieces * t / threads, op->pieces * (t + 1) / threads);
        }
    }
    return failed;
}
