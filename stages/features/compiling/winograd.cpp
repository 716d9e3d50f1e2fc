// A 3x3 convolution with stride 1 and padding 1, as Winograd's F(4x4, 3x3). See convolutions.py.

#include <algorithm>
#include <cstdint>

#ifdef __AVX512F__
constexpr int LANES = 16, GROUP = 8;
#else
constexpr int LANES = 8, GROUP = 6;
#endif
// The innermost loop keeps GROUP tiles by BLOCK output channels in registers.
constexpr int BLOCK = 2 * LANES;

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int64_t Size;

static inline Vec &at(const float *address) { return *(Vec *)address; }

// The three transforms of Lavin and Gray, in one dimension. Each is applied down the columns,
// and then along the rows.

static inline void transform_input(const Vec *d, int step, Vec *out) {
  Vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
  Vec even = d4 - 4 * d2, odd = d3 - 4 * d1, far = d4 - d2, near = 2 * (d3 - d1);
  out[0] = 4 * d0 - 5 * d2 + d4;
  out[step] = even + odd;
  out[2 * step] = even - odd;
  out[3 * step] = far + near;
  out[4 * step] = far - near;
  out[5 * step] = 4 * d1 - 5 * d3 + d[5 * step];
}

constexpr float FILTER[6][3] = {
    {1 / 4.f, 0, 0},
    {-1 / 6.f, -1 / 6.f, -1 / 6.f},
    {-1 / 6.f, 1 / 6.f, -1 / 6.f},
    {1 / 24.f, 1 / 12.f, 1 / 6.f},
    {1 / 24.f, -1 / 12.f, 1 / 6.f},
    {0, 0, 1},
};

static inline Vec transform_filter(int row, Vec g0, Vec g1, Vec g2) {
  return FILTER[row][0] * g0 + FILTER[row][1] * g1 + FILTER[row][2] * g2;
}

static inline void transform_output(const Vec *m, int step, Vec *out) {
  Vec sum = m[step] + m[2 * step], difference = m[step] - m[2 * step];
  Vec far_sum = m[3 * step] + m[4 * step], far_difference = m[3 * step] - m[4 * step];
  out[0] = m[0] + sum + far_sum;
  out[step] = difference + 2 * far_difference;
  out[2 * step] = sum + 4 * far_sum;
  out[3 * step] = difference + 8 * far_difference + m[5 * step];
}

// products (tiles, BLOCK) = inputs (tiles, channels) x filters (channels, BLOCK)
template <int TILES>
static inline void multiply(const float *inputs, const Vec *filters, Vec *products, Size channels) {
  Vec sums[TILES][2] = {};
  for (Size c = 0; c < channels; c++)
    for (int t = 0; t < TILES; t++)
      for (int half = 0; half < 2; half++)
        sums[t][half] += inputs[t * channels + c] * filters[2 * c + half];
  for (int t = 0; t < TILES; t++)
    for (int half = 0; half < 2; half++) products[2 * t + half] = sums[t][half];
}

struct Tile {
  Size image, top, left;
  Tile(Size index, Size height, Size width) {
    Size across = (width + 3) / 4, down = (height + 3) / 4;
    image = index / (across * down), top = index / across % down * 4, left = index % across * 4;
  }
};

// Computes the `count` tiles from `first` on. `x` is (images, height, width, channels), `weight`
// is (3, 3, channels, outputs), and `y` is (images, height, width, outputs). Both numbers of
// channels are multiples of 32. `scratch` holds this many floats:
//     36 * ((count + 1) * (channels + outputs) + 16) + 6 * channels * outputs
extern "C" void convolve(const float *x, const float *weight, float *y, float *scratch, Size first,
                         Size count, Size height, Size width, Size channels, Size outputs) {
  // The padding keeps the 36 planes from falling into the same sets of the cache.
  const Size plane = count * channels + LANES, product_plane = (count + 1) * 2;
  float *inputs = scratch;

#pragma omp parallel for
  for (Size t = 0; t < count; t++) {
    Tile tile(first + t, height, width);
    for (Size c = 0; c < channels; c += LANES) {
      Vec d[36], half_done[36];
      for (int i = 0; i < 36; i++) {
        Size row = tile.top + i / 6 - 1, column = tile.left + i % 6 - 1;
        bool inside = 0 <= row && row < height && 0 <= column && column < width;
        d[i] = inside ? at(x + ((tile.image * height + row) * width + column) * channels + c) : Vec{};
      }
      for (int j = 0; j < 6; j++) transform_input(d + j, 6, half_done + j);
      for (int i = 0; i < 6; i++) transform_input(half_done + 6 * i, 1, d + 6 * i);
      for (int i = 0; i < 36; i++) at(inputs + i * plane + t * channels + c) = d[i];
    }
  }

#pragma omp parallel for
  for (Size o = 0; o < outputs; o += BLOCK) {
    Size own = 36 * product_plane + 6 * channels * 2;
    Vec *products = (Vec *)(inputs + 36 * plane) + o / BLOCK * own;
    Vec *filters = products + 36 * product_plane;
    for (int i = 0; i < 6; i++) {
      for (Size k = 0; k < 2 * channels; k++) {
        const float *g = weight + k / 2 * outputs + o + k % 2 * LANES;
        Size tap = channels * outputs;
        Vec row[3];
        for (int j = 0; j < 3; j++)
          row[j] = transform_filter(i, at(g + j * tap), at(g + (3 + j) * tap), at(g + (6 + j) * tap));
        for (int j = 0; j < 6; j++)
          filters[j * 2 * channels + k] = transform_filter(j, row[0], row[1], row[2]);
      }
      for (int j = 0; j < 6; j++) {
        const float *from = inputs + (6 * i + j) * plane;
        Vec *by = filters + j * 2 * channels, *into = products + (6 * i + j) * product_plane;
        Size t = 0;
        for (; t + GROUP <= count; t += GROUP)
          multiply<GROUP>(from + t * channels, by, into + 2 * t, channels);
        for (; t + 4 <= count; t += 4) multiply<4>(from + t * channels, by, into + 2 * t, channels);
        for (; t < count; t++) multiply<1>(from + t * channels, by, into + 2 * t, channels);
      }
    }
    for (Size k = 0; k < 2 * count; k++) {
      Tile tile(first + k / 2, height, width);
      Vec m[36], half_done[24];
      for (int i = 0; i < 36; i++) m[i] = products[i * product_plane + k];
      for (int j = 0; j < 6; j++) transform_output(m + j, 6, half_done + j);
      for (int i = 0; i < 4; i++) transform_output(half_done + 6 * i, 1, m + 4 * i);
      for (Size i = 0; i < std::min<Size>(4, height - tile.top); i++)
        for (Size j = 0; j < std::min<Size>(4, width - tile.left); j++) {
          Size pixel = (tile.image * height + tile.top + i) * width + tile.left + j;
          at(y + pixel * outputs + o + k % 2 * LANES) = m[4 * i + j];
        }
    }
  }
}
