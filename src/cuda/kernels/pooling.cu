// Max pooling of channels-last images, with a thread for each element of the result.

struct Pooling {
  int channels, height, width, out_height, out_width;
  int kernel_h, kernel_w, stride_h, stride_w, top, left;
};

// `winners` gets the pixel, counted along the rows of its image, that gave each maximum.
KERNEL max_pool(const float* x, float* y, int* winners, long long size, Pooling p) {
  long long i = thread_index();
  if (i >= size) return;
  long long place = i / p.channels, out_pixels = p.out_height * p.out_width;
  int out_pixel = place % out_pixels;
  int top = out_pixel / p.out_width * p.stride_h - p.top;
  int left = out_pixel % p.out_width * p.stride_w - p.left;
  const float* channel = x + place / out_pixels * p.height * p.width * p.channels + i % p.channels;
  float best = minus_infinity();
  int winner = max(top, 0) * p.width + max(left, 0);
  for (int row = max(top, 0); row < min(top + p.kernel_h, p.height); row++) {
    for (int column = max(left, 0); column < min(left + p.kernel_w, p.width); column++) {
      int pixel = row * p.width + column;
      float value = channel[(long long)pixel * p.channels];
      if (value > best || value != value) best = value, winner = pixel;
    }
  }
  y[i] = best;
  winners[i] = winner;
}

// The first window along an axis that covers a position, counted from the padding's edge.
__device__ inline int first_window(int position, int kernel, int stride) {
  return position < kernel ? 0 : (position - kernel) / stride + 1;
}

// Each input gathers from the windows over it, so there are no atomics and the sum has one order.
KERNEL max_pool_grad(const float* dy, const int* winners, float* dx, long long size, Pooling p) {
  long long i = thread_index();
  if (i >= size) return;
  long long place = i / p.channels, pixels = p.height * p.width;
  int pixel = place % pixels;
  int row = pixel / p.width + p.top, column = pixel % p.width + p.left;
  long long channel = place / pixels * p.out_height * p.out_width * p.channels + i % p.channels;
  int rows = min(row / p.stride_h + 1, p.out_height);
  int columns = min(column / p.stride_w + 1, p.out_width);
  float total = 0;
  for (int r = first_window(row, p.kernel_h, p.stride_h); r < rows; r++) {
    for (int c = first_window(column, p.kernel_w, p.stride_w); c < columns; c++) {
      long long at = channel + (long long)(r * p.out_width + c) * p.channels;
      if (winners[at] == pixel) total += dy[at];
    }
  }
  dx[i] = total;
}
