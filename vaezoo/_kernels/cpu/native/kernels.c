// Winograd's convolution F(4×4, 3×3), and the norms around it, on channels-last maps in float32 or bfloat16.
//
// It uses only the vector extensions of GCC and Clang, so one source suits SSE, AVX2, AVX-512 and NEON. It allocates
// nothing and starts no threads: several of torch's threads call a function with one job, and take its items in turn.
// `structures.py` has the same structures, and `winograd.py` sizes the buffers.
#include <stdint.h>
#include <string.h>

// The floats in a vector, and the vectors of outputs that the innermost loop holds for each of its ROWS tiles.
#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };
#elif defined(__aarch64__)
enum { LANES = 4, VECTORS = 4 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
enum { ROWS = 6, PANEL = LANES * VECTORS, OUTPUTS = 64, MOST_PRODUCTS = 36, SKEW = 16 };
enum { NO_ACTIVATION, SILU, RELU };

typedef int64_t index_t;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef float quad __attribute__((vector_size(16)));
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))  // Inlining these would take the compiler seconds.
#define EACH(i, count) for (index_t i = 0; i < (count); i++)
#define UNROLLED(i, count) _Pragma("GCC unroll 6") for (int i = 0; i < (count); i++)

// Consecutive rows of a map. The strides are in bytes.
typedef struct { char *data; index_t rows, by_sample, by_frame, by_row, by_column; } Piece;
typedef struct { const Piece *pieces; index_t samples, frames, rows, columns, channels, is_bfloat16; } Map;
// activation((x − centre) / rms(x) · scale + shift). Each part may be absent. `by_sample` is the vectors' stride.
typedef struct { const float *centre, *scale, *shift; index_t by_sample, divides_by_rms, activation; double eps; } Norm;
typedef struct { index_t next_item, next_thread; } Turns;

index_t lanes(void) { return LANES; }
INLINE index_t least(index_t a, index_t b) { return a < b ? a : b; }
INLINE index_t ceiling(index_t count, index_t unit) { return (count + unit - 1) / unit; }
INLINE index_t take(index_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
INLINE vec all(float value) { return value - (vec){0}; }
#define WHERE(mask, yes, no) ((vec)(((bits)(mask) & (bits)(yes)) | (~(bits)(mask) & (bits)(no))))

// Reading and writing pixels. The last vector of a pixel's `channels` may be partial.

INLINE vec load_whole(const void *pixel, index_t first, int is_bfloat16) {
  if (!is_bfloat16) return *(const vec *)((const float *)pixel + first);
  return (vec)(__builtin_convertvector(*(const halves *)((const uint16_t *)pixel + first), bits) << 16);
}

INLINE void store_whole(void *pixel, index_t first, int is_bfloat16, vec x) {
  if (is_bfloat16) {
    bits to_nearest_even = (bits)WHERE(x == x, (bits)x + 0x7FFF + ((bits)x >> 16 & 1), all(__builtin_nanf("")));
    *(halves *)((uint16_t *)pixel + first) = __builtin_convertvector(to_nearest_even >> 16, halves);
  } else {
    *(vec *)((float *)pixel + first) = x;
  }
}

APART vec load_part(const char *pixel, index_t first, index_t channels, int is_bfloat16) {
  vec padded = {0};
  memcpy(&padded, pixel + first * (4 >> is_bfloat16), (channels - first) * (4 >> is_bfloat16));
  return load_whole(&padded, 0, is_bfloat16);
}

APART void store_part(char *pixel, index_t first, index_t channels, int is_bfloat16, vec x) {
  vec padded;
  store_whole(&padded, 0, is_bfloat16, x);
  memcpy(pixel + first * (4 >> is_bfloat16), &padded, (channels - first) * (4 >> is_bfloat16));
}

INLINE vec load(const void *pixel, index_t first, index_t channels, int is_bfloat16) {
  if (__builtin_expect(first + LANES <= channels, 1)) return load_whole(pixel, first, is_bfloat16);
  return load_part(pixel, first, channels, is_bfloat16);
}

INLINE void store(void *pixel, index_t first, index_t channels, int is_bfloat16, vec x) {
  if (__builtin_expect(first + LANES <= channels, 1)) store_whole(pixel, first, is_bfloat16, x);
  else store_part(pixel, first, channels, is_bfloat16, x);
}

typedef struct { char *data; index_t by_column; } Row;

// A row outside the map has no data.
APART Row row_of(const Map *map, index_t sample, index_t frame, index_t row) {
  if (row < 0 || row >= map->rows || frame >= map->frames) return (Row){0, 0};
  const Piece *piece = map->pieces;
  for (; row >= piece->rows; piece++) row -= piece->rows;
  char *data = piece->data + sample * piece->by_sample + frame * piece->by_frame + row * piece->by_row;
  return (Row){data, piece->by_column};
}

// Norms

INLINE vec silu(vec x) {
  vec t = WHERE(x < -80, all(80), WHERE(x > 80, all(-80), -x));
  vec shifted = t * 1.44269504f + 0x1.8p23f;  // Its lowest bits are the nearest whole number of doublings.
  vec doublings = shifted - 0x1.8p23f;
  vec rest = t - doublings * 0.693359375f + doublings * 2.12194440e-4f;
  vec series = 1.f / 24 + rest * (1.f / 120 + rest * (1.f / 720 + rest * (1.f / 5040)));
  series = 1 + rest * (1 + rest * (0.5f + rest * (1.f / 6 + rest * series)));
  return x / (1 + (vec)((bits)series + ((bits)shifted << 23)));
}

// What the norm multiplies the whole pixel by.
APART float factor_of(const Norm *norm, const Map *map, const char *pixel) {
  if (!norm->divides_by_rms) return 1;
  union { vec whole; quad parts[LANES / 4]; } squares = {all(0)};
  vec running = all(0);
  for (index_t c = 0; c < map->channels; c += LANES) {
    vec x = load(pixel, c, map->channels, map->is_bfloat16);
    running += x * x;
  }
  squares.whole = running;
  quad sum = {0};
  UNROLLED(i, LANES / 4) sum += squares.parts[i];
  float squared_length = (sum[0] + sum[2]) + (sum[1] + sum[3]) + (float)norm->eps * map->channels;
  return __builtin_sqrtf(map->channels / (squared_length < 1e-24f ? 1e-24f : squared_length));
}

// Channels from `c` on. `limit` is the number of channels, or for a whole vector anything beyond it.
INLINE vec normalised(const Norm norm, vec x, float factor, index_t offset, index_t c, index_t limit) {
  if (norm.centre) x -= load(norm.centre + offset, c, limit, 0);
  else x *= factor;
  if (norm.scale) x *= load(norm.scale + offset, c, limit, 0);
  if (norm.shift) x += load(norm.shift + offset, c, limit, 0);
  if (norm.activation == SILU) return silu(x);
  if (norm.activation == RELU) return WHERE(x < 0, all(0), x);
  return x;
}

APART void normalise_pixel(const Norm *given, const Map *map, const char *pixel, float factor, index_t sample,
                           void *out, index_t out_channels, int to_bfloat16) {
  const Norm norm = *given;
  const index_t offset = sample * norm.by_sample, channels = map->channels, from_bfloat16 = map->is_bfloat16;
  index_t c = 0;
  for (; c + LANES <= channels; c += LANES) {
    vec x = load_whole(pixel, c, from_bfloat16);
    store_whole(out, c, to_bfloat16, normalised(norm, x, factor, offset, c, c + LANES));
  }
  if (c < channels) {
    vec x = load_part(pixel, c, channels, from_bfloat16);
    store(out, c, out_channels, to_bfloat16, normalised(norm, x, factor, offset, c, channels));
  }
}

typedef struct { Turns turns; Map input, output; Norm norm; } NormJob;

// An item is one row of one frame.
void normalise(NormJob *job) {
  const Map in = job->input;
  for (index_t item; (item = take(&job->turns.next_item)) < in.samples * in.frames * in.rows;) {
    index_t sample = item / in.rows / in.frames, frame = item / in.rows % in.frames, row = item % in.rows;
    Row from = row_of(&in, sample, frame, row), to = row_of(&job->output, sample, frame, row);
    EACH(x, in.columns) {
      char *pixel = from.data + x * from.by_column, *out = to.data + x * to.by_column;
      float factor = factor_of(&job->norm, &in, pixel);
      normalise_pixel(&job->norm, &in, pixel, factor, sample, out, in.channels, in.is_bfloat16);
    }
  }
}

// `sums` is (samples, parts, 2, channels), and starts as zeros. In double precision a sum of squares loses nothing.
typedef struct { Turns turns; Map input; double *sums; index_t parts; } SumsJob;

// An item is one part of a sample's rows.
void sum_values_and_squares(SumsJob *job) {
  const Map in = job->input;
  index_t rows = in.frames * in.rows;
  for (index_t item; (item = take(&job->turns.next_item)) < in.samples * job->parts;) {
    double *restrict values = job->sums + item * 2 * in.channels, *restrict squares = values + in.channels;
    index_t part = item % job->parts;
    for (index_t row = part * rows / job->parts; row < (part + 1) * rows / job->parts; row++) {
      Row from = row_of(&in, item / job->parts, row / in.rows, row % in.rows);
      EACH(x, in.columns) {
        const char *pixel = from.data + x * from.by_column;
        EACH(c, in.channels) {
          union { uint32_t bits; float value; } number;
          number.bits = in.is_bfloat16 ? (uint32_t)((const uint16_t *)pixel)[c] << 16 : ((const uint32_t *)pixel)[c];
          values[c] += number.value;
          squares[c] += (double)number.value * number.value;
        }
      }
    }
  }
}

// The transforms along one axis. They evaluate at 0, ±A, ±B and infinity; points near 1 keep rounding errors small.
// An upsampler's repeated pixels cancel at −1. So it takes A = 1, and has five products along an axis instead of six.
#define A (upsamples ? 1.f : 0.625f)
#define B (upsamples ? 0.5f : 1.5f)
#define POINTS (6 - upsamples)

// From the six pixels of a tile, or from the four that an upsampler repeats.
INLINE void into_products(int upsamples, const vec *x, vec *y) {
  vec x0 = x[0], x1 = x[1], x2 = x[2 - upsamples], x3 = x[3 - upsamples];
  vec x4 = x[4 - 2 * upsamples], x5 = x[5 - 2 * upsamples];
  vec even_a = x4 - B * B * x2, odd_a = x3 - B * B * x1, even_b = x4 - A * A * x2, odd_b = x3 - A * A * x1;
  y[0] = A * A * B * B * x0 + (x4 - (A * A + B * B) * x2);
  y[1] = A * A * B * B * x1 + (x5 - (A * A + B * B) * x3);
  y[2] = even_b + B * odd_b;
  y[3] = even_b - B * odd_b;
  y[4] = even_a + A * odd_a;
  if (!upsamples) y[5] = even_a - A * odd_a;
}

INLINE void weights_into_products(int upsamples, const vec *w, vec *y) {
  const float at_a = 1 / (2. * A * A * (A * A - B * B)), at_b = 1 / (2. * B * B * (B * B - A * A));
  y[0] = w[0] * (float)(1 / (1. * A * A * B * B));
  y[1] = w[2];
  y[2] = (w[0] + B * B * w[2] + B * w[1]) * at_b;
  y[3] = (w[0] + B * B * w[2] - B * w[1]) * at_b;
  y[4] = (w[0] + A * A * w[2] + A * w[1]) * at_a;
  if (!upsamples) y[5] = (w[0] + A * A * w[2] - A * w[1]) * at_a;
}

INLINE void out_of_products(int upsamples, const vec *x, vec *y) {
  vec sum_b = x[2] + x[3], difference_b = x[2] - x[3];
  vec sum_a = x[4], difference_a = x[4];
  if (!upsamples) sum_a += x[5], difference_a -= x[5];
  y[0] = x[0] + sum_a + sum_b;
  y[1] = A * difference_a + B * difference_b;
  y[2] = A * A * sum_a + B * B * sum_b;
  y[3] = A * A * A * difference_a + B * B * B * difference_b + x[1];
}

// Transformed weights lie in the order in which `multiply` reads them: by block of OUTPUTS, product, tap in time,
// run of `depth` inputs, PANEL of outputs, and input. Outputs are padded to whole vectors.
typedef struct { index_t outputs, inputs, taps, depth, upsamples; float *data; } Weights;
// The strides of `source` count floats: by output, input, tap, row and column.
typedef struct { Turns turns; Weights weights; const float *source; index_t strides[5]; } WeightsJob;

INLINE index_t width_of_block(const Weights *weights, index_t block) {
  return least(OUTPUTS, ceiling(weights->outputs, LANES) * LANES - block * OUTPUTS);
}

INLINE void transform_weights_as(int upsamples, const WeightsJob *job, index_t first_output) {
  const Weights w = job->weights;
  const index_t *strides = job->strides;
  index_t block = first_output / OUTPUTS, in_block = first_output % OUTPUTS, width = width_of_block(&w, block);
  index_t panel_width = least(PANEL, width - in_block), by_product = w.taps * w.inputs * width;
  float *start = w.data + block * OUTPUTS * POINTS * POINTS * w.taps * w.inputs;
  EACH(input, w.inputs) EACH(tap, w.taps) for (index_t v = 0; v < panel_width; v += LANES) {
    vec given[3][3] = {0}, turned[6][3], line[6];
    EACH(lane, least(LANES, w.outputs - first_output - v)) {
      const float *from = job->source + (first_output + v + lane) * strides[0] + input * strides[1] + tap * strides[2];
      UNROLLED(y, 3) UNROLLED(x, 3) ((float *)&given[x][y])[lane] = from[y * strides[3] + x * strides[4]];
    }
    UNROLLED(x, 3) {
      weights_into_products(upsamples, given[x], line);
      UNROLLED(i, POINTS) turned[i][x] = line[i];
    }
    index_t in_run = input % w.depth, run_start = input - in_run, run_length = least(w.depth, w.inputs - run_start);
    float *to = start + (tap * w.inputs + run_start) * width + in_block * run_length + in_run * panel_width + v;
    EACH(i, POINTS) {
      weights_into_products(upsamples, turned[i], line);
      UNROLLED(j, POINTS) *(vec *)(to + (i * POINTS + j) * by_product) = line[j];
    }
  }
}

// An item is one PANEL of outputs.
void transform_weights(WeightsJob *job) {
  for (index_t first; (first = take(&job->turns.next_item) * PANEL) < job->weights.outputs;) {
    if (job->weights.upsamples) transform_weights_as(1, job, first);
    else transform_weights_as(0, job, first);
  }
}

// output = convolution(norm(input)) + bias + shortcut. The input is padded with zeros after its norm.
//
// A place is a tile of 4×4 outputs in a group of `frames` frames. An item is a run of `places` of them, and one of
// `splits` shares of the outputs. A thread transforms the item's inputs once. For each block of OUTPUTS it then
// multiplies, and transforms back. Taps in time read the same transformed frames, from a later frame on.
typedef struct {
  Turns turns;
  Map input, output, shortcut;
  Norm norm;
  Weights weights;
  const float *bias;
  index_t left, top, frames, places, splits;
  float *scratch;
  index_t floats_per_thread;
} Job;

typedef struct { index_t sample, frame, y, x; } Place;

// One thread's part of the scratch.
typedef struct {
  float *pixels;    // The six pixels of a column after their norm, and one of zeros.
  float *columns;   // The last six columns, transformed downwards. Neighbouring tiles share two.
  float *products;  // By tile, product and output.
  float *tiles;     // By product, run of `depth` inputs, tile and input.
  index_t padded_inputs, by_run, by_product;
} Buffers;

APART Place place_of(const Job *job, index_t number) {
  index_t across = ceiling(job->output.columns, 4), down = ceiling(job->output.rows, 4);
  index_t groups = ceiling(job->output.frames, job->frames), group = number / (across * down);
  return (Place){group / groups, group % groups * job->frames, number / across % down, number % across};
}

INLINE void transform_column(int upsamples, const Job *job, const Buffers *b, const Row *rows, index_t sample,
                             index_t x, float *column) {
  const index_t channels = job->input.channels, padded = b->padded_inputs;
  const int has_norm = job->norm.scale || job->norm.divides_by_rms || job->norm.activation;
  const int is_copied = has_norm || job->input.is_bfloat16 || channels != padded;
  const char *given_pixels[6];
  const float *pixels[6];
  float factors[6];
  EACH(i, 6 - 2 * upsamples) {  // The factors come first, so that their square roots overlap.
    int is_inside = rows[i].data && x >= 0 && x < job->input.columns;
    given_pixels[i] = is_inside ? rows[i].data + x * rows[i].by_column : 0;
    factors[i] = is_inside ? factor_of(&job->norm, &job->input, given_pixels[i]) : 0;
  }
  EACH(i, 6 - 2 * upsamples) {
    float *own = b->pixels + i * padded;
    pixels[i] = !given_pixels[i] ? b->pixels + 6 * padded : is_copied ? own : (const float *)given_pixels[i];
    if (pixels[i] == own) normalise_pixel(&job->norm, &job->input, given_pixels[i], factors[i], sample, own, padded, 0);
  }
  for (index_t c = 0; c < padded; c += LANES) {
    vec given[6], line[6];
    UNROLLED(i, 6 - 2 * upsamples) given[i] = *(const vec *)(pixels[i] + c);
    into_products(upsamples, given, line);
    UNROLLED(i, POINTS) *(vec *)(column + i * padded + c) = line[i];
  }
}

INLINE void transform_inputs(int upsamples, const Job *job, const Buffers *b, index_t first, index_t count) {
  const int side = 6 - 2 * upsamples, hop = side - 2;
  const index_t padded = b->padded_inputs, depth = job->weights.depth, by_product = b->by_product;
  EACH(frame, job->frames + job->weights.taps - 1) EACH(number, count) {
    Place place = place_of(job, first + number);
    Row rows[6];
    float *columns[6];
    EACH(i, side) rows[i] = row_of(&job->input, place.sample, place.frame + frame, place.y * hop + i - job->top);
    EACH(j, side) columns[j] = b->columns + (place.x * hop + j) % side * (6 * padded + SKEW);
    for (int j = number && place.x ? 2 : 0; j < side; j++)
      transform_column(upsamples, job, b, rows, place.sample, place.x * hop + j - job->left, columns[j]);
    EACH(i, POINTS) for (index_t run = 0; run * depth < padded; run++) {
      float *to = b->tiles + i * POINTS * by_product + run * b->by_run + (frame * count + number) * depth;
      for (index_t c = 0; c < least(depth, padded - run * depth); c += LANES) {
        vec given[6], line[6];
        UNROLLED(j, side) given[j] = *(const vec *)(columns[j] + i * padded + run * depth + c);
        into_products(upsamples, given, line);
        UNROLLED(j, POINTS) *(vec *)(to + j * by_product + c) = line[j];
      }
    }
  }
}

// ROWS tiles times one panel of weights. Each run is summed from zero, which keeps the chains of rounding short.
INLINE void multiply_rows(int vectors, const float *tiles, index_t depth, const float *panel, index_t inputs,
                          const float *upcoming, float *products, int adds) {
  vec sums[ROWS][VECTORS];
  UNROLLED(r, ROWS) UNROLLED(v, vectors) sums[r][v] = all(0);
  EACH(k, inputs) {
    vec weights[VECTORS];
    __builtin_prefetch(upcoming + k * LANES, 0, 2);
    __builtin_prefetch(tiles + ROWS * depth + k * ROWS);
    UNROLLED(v, vectors) weights[v] = *(const vec *)(panel + (k * vectors + v) * LANES);
    UNROLLED(r, ROWS) UNROLLED(v, vectors) sums[r][v] += tiles[r * depth + k] * weights[v];
  }
  UNROLLED(r, ROWS) UNROLLED(v, vectors) {
    vec *to = (vec *)(products + r * MOST_PRODUCTS * OUTPUTS + v * LANES);
    if (adds) sums[r][v] += *to;
    *to = sums[r][v];
  }
}

// The last group of ROWS may reach past the item's tiles. What it computes there is never read.
APART void multiply(const Job *job, const Buffers *b, index_t block, index_t count) {
  const Weights w = job->weights;
  const index_t products = w.upsamples ? 25 : 36, width = width_of_block(&w, block);
  const float *panel = w.data + block * OUTPUTS * products * w.taps * w.inputs;
  EACH(product, products) EACH(tap, w.taps) for (index_t run = 0; run * w.depth < w.inputs; run++) {
    const float *tiles = b->tiles + product * b->by_product + run * b->by_run + tap * count * w.depth;
    index_t inputs = least(w.depth, w.inputs - run * w.depth);
    for (index_t output = 0; output < width; output += PANEL) {
      index_t vectors = least(PANEL, width - output) / LANES;
      const float *next_panel = panel + inputs * vectors * LANES;
      EACH(group, ceiling(count * job->frames, ROWS)) {
        const float *rows = tiles + group * ROWS * w.depth;
        const float *upcoming = next_panel + least(group, vectors - 1) * inputs * LANES;
        float *to = b->products + (group * ROWS * MOST_PRODUCTS + product) * OUTPUTS + output;
        UNROLLED(v, VECTORS) {  // Each count gets a loop of its own, whose sums stay in registers.
          if (vectors == v + 1) multiply_rows(v + 1, rows, w.depth, panel, inputs, upcoming, to, tap || run);
        }
      }
      panel = next_panel;
    }
  }
}

INLINE void transform_outputs(int upsamples, int is_bfloat16, const Job *job, const Buffers *b, index_t block,
                              index_t first, index_t count) {
  const index_t channels = job->output.channels;
  EACH(frame, job->frames) EACH(number, count) {
    Place place = place_of(job, first + number);
    index_t columns = least(4, job->output.columns - place.x * 4);
    Row rows[4], shortcuts[4];
    EACH(i, 4) rows[i] = row_of(&job->output, place.sample, place.frame + frame, place.y * 4 + i);
    EACH(i, 4) shortcuts[i] = row_of(&job->shortcut, place.sample, place.frame + frame, place.y * 4 + i);
    for (index_t c = block * OUTPUTS; c < least(channels, (block + 1) * OUTPUTS); c += LANES) {
      const float *from = b->products + (frame * count + number) * MOST_PRODUCTS * OUTPUTS + c % OUTPUTS;
      vec bias = job->bias ? load(job->bias, c, channels, 0) : all(0), given[6], line[4], turned[4][6];
      UNROLLED(j, POINTS) {
        UNROLLED(i, POINTS) given[i] = *(const vec *)(from + (i * POINTS + j) * OUTPUTS);
        out_of_products(upsamples, given, line);
        UNROLLED(i, 4) turned[i][j] = line[i];
      }
      EACH(i, 4) if (rows[i].data) {
        out_of_products(upsamples, turned[i], line);
        UNROLLED(j, 4) if (j < columns) {
          index_t x = place.x * 4 + j;
          vec y = line[j] + bias;
          if (shortcuts[i].data) y += load(shortcuts[i].data + x * shortcuts[i].by_column, c, channels, is_bfloat16);
          store(rows[i].data + x * rows[i].by_column, c, channels, is_bfloat16, y);
        }
      }
    }
  }
}

static Buffers buffers_of(const Job *job, index_t thread) {
  Buffers b;
  index_t tiles = ceiling(job->places * job->frames, ROWS) * ROWS;
  b.padded_inputs = ceiling(job->input.channels, LANES) * LANES;
  b.by_run = (tiles + (job->weights.taps - 1) * job->places) * job->weights.depth;
  b.by_product = ceiling(b.padded_inputs, job->weights.depth) * b.by_run + SKEW;  // Lest all share the cache's sets.
  b.pixels = job->scratch + thread * job->floats_per_thread;
  b.columns = b.pixels + 7 * b.padded_inputs;
  b.products = b.columns + 6 * (6 * b.padded_inputs + SKEW);
  b.tiles = b.products + tiles * MOST_PRODUCTS * OUTPUTS;
  memset(b.pixels + 6 * b.padded_inputs, 0, 4 * b.padded_inputs);
  return b;
}

void convolve(Job *job) {
  const Map out = job->output;
  const Buffers b = buffers_of(job, take(&job->turns.next_thread));
  const index_t blocks = ceiling(out.channels, OUTPUTS);
  const index_t tiles_of_frame = ceiling(out.rows, 4) * ceiling(out.columns, 4);
  const index_t places = out.samples * ceiling(out.frames, job->frames) * tiles_of_frame;
  for (index_t item; (item = take(&job->turns.next_item)) < ceiling(places, job->places) * job->splits;) {
    index_t first = item / job->splits * job->places, count = least(job->places, places - first);
    index_t share = item % job->splits;
    if (job->weights.upsamples) transform_inputs(1, job, &b, first, count);
    else transform_inputs(0, job, &b, first, count);
    for (index_t block = share * blocks / job->splits; block < (share + 1) * blocks / job->splits; block++) {
      multiply(job, &b, block, count);
      if (job->weights.upsamples) transform_outputs(1, out.is_bfloat16, job, &b, block, first, count);
      else transform_outputs(0, out.is_bfloat16, job, &b, block, first, count);
    }
  }
}
