// Pooling of channels-last images, with a thread for each element of the result.

struct Pooling {
  int channels, height, width, out_height, out_width;
  int kernel_h, kernel_w, stride_h, stride_w, top, left;
};

// Rows [top, bottom) and columns [left, right).
struct Box {
  int top, bottom, left, right;
  __device__ int area() const { return (bottom - top) * (right - left); }
};

// The pixels under an output's window, without the padding.
__device__ inline Box window_of(int row, int column, const Pooling& p) {
  int top = row * p.stride_h - p.top, left = column * p.stride_w - p.left;
  return {max(top, 0), min(top + p.kernel_h, p.height),
          max(left, 0), min(left + p.kernel_w, p.width)};
}

// The outputs whose windows cover a pixel.
__device__ inline Box windows_over(int row, int column, const Pooling& p) {
  row += p.top, column += p.left;
  return {row < p.kernel_h ? 0 : (row - p.kernel_h) / p.stride_h + 1,
          min(row / p.stride_h + 1, p.out_height),
          column < p.kernel_w ? 0 : (column - p.kernel_w) / p.stride_w + 1,
          min(column / p.stride_w + 1, p.out_width)};
}

// Where an element lies in images of `height` by `width`.
struct Element {
  long long image;
  int row, column, channel;

  __device__ Element(long long i, int height, int width, int channels) {
    long long place = i / channels;
    image = place / (height * width);
    int pixel = place - image * height * width;
    row = pixel / width, column = pixel % width, channel = i - place * channels;
  }

  // The index of the same image and channel at another pixel, in images of another size.
  __device__ long long at(int pixel, int pixels, int channels) const {
    return (image * pixels + pixel) * channels + channel;
  }
};

// `winners` gets the pixel, counted along the rows of its image, that gave each maximum.
KERNEL max_pool(const float* x, float* y, int* winners, long long size, Pooling p) {
  long long i = thread_index();
  if (i >= size) return;
  Element e(i, p.out_height, p.out_width, p.channels);
  Box box = window_of(e.row, e.column, p);
  float best = minus_infinity();
  int winner = box.top * p.width + box.left;
  for (int row = box.top; row < box.bottom; row++) {
    for (int column = box.left; column < box.right; column++) {
      int pixel = row * p.width + column;
      float value = x[e.at(pixel, p.height * p.width, p.channels)];
      if (value > best || value != value) best = value, winner = pixel;
    }
  }
  y[i] = best;
  winners[i] = winner;
}

KERNEL avg_pool(const float* x, float* y, long long size, Pooling p) {
  long long i = thread_index();
  if (i >= size) return;
  Element e(i, p.out_height, p.out_width, p.channels);
  Box box = window_of(e.row, e.column, p);
  float total = 0;
  for (int row = box.top; row < box.bottom; row++) {
    float of_row = 0;  // Keeps the rounding error of a global average small.
    for (int column = box.left; column < box.right; column++)
      of_row += x[e.at(row * p.width + column, p.height * p.width, p.channels)];
    total += of_row;
  }
  y[i] = total / box.area();
}

// Each input gathers from the windows over it, so there are no atomics and the sum has one order.
template <class Share>
__device__ void gather(float* dx, long long size, const Pooling& p, Share share) {
  long long i = thread_index();
  if (i >= size) return;
  Element e(i, p.height, p.width, p.channels);
  Box box = windows_over(e.row, e.column, p);
  float total = 0;
  for (int row = box.top; row < box.bottom; row++) {
    for (int column = box.left; column < box.right; column++) {
      long long at = e.at(row * p.out_width + column, p.out_height * p.out_width, p.channels);
      total += share(at, row, column, e.row * p.width + e.column);
    }
  }
  dx[i] = total;
}

KERNEL max_pool_grad(const float* dy, const int* winners, float* dx, long long size, Pooling p) {
  gather(dx, size, p, [&](long long at, int, int, int pixel) {
    return winners[at] == pixel ? dy[at] : 0;
  });
}

KERNEL avg_pool_grad(const float* dy, float* dx, long long size, Pooling p) {
  gather(dx, size, p, [&](long long at, int row, int column, int) {
    return dy[at] / window_of(row, column, p).area();
  });
}
