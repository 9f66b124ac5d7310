// Pooling of channels-last images, with a thread for every V channels of the result.
// `count` is the number of threads.
#include "element.cuh"

// Windows are small. Unrolling would only take registers, and so resident threads.
#define ROLLED _Pragma("unroll 1")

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

// Where a thread's elements lie in images of `height` by `width`.
struct Spot {
  long long image;
  int row, column, lane, lanes;

  __device__ Spot(long long i, int height, int width, int channels) : lanes(channels / V) {
    const long long place = i / lanes;
    image = place / (height * width);
    const int pixel = place - image * height * width;
    row = pixel / width, column = pixel % width, lane = i - place * lanes;
  }

  // The index of the same image and channels at another pixel, in images of another size.
  __device__ long long at(int row, int column, int height, int width) const {
    return (image * height * width + (row * width + column)) * lanes + lane;
  }
};

// Calls visit(column, elements) along a row of the box, with several loads in flight.
template <class Visit>
__device__ void along(int row, Box box, const Elements* x, const Spot& spot, const Pooling& p,
                      Visit visit) {
  constexpr int UNROLL = 4;
  ROLLED for (int left = box.left; left < box.right; left += UNROLL) {
    Elements xs[UNROLL];
    EACH(u, UNROLL) if (left + u < box.right) xs[u] = x[spot.at(row, left + u, p.height, p.width)];
    EACH(u, UNROLL) if (left + u < box.right) visit(left + u, xs[u]);
  }
}

// Which cell of an output's window a pixel is, counted along its rows with the padding.
__device__ inline int cell_of(int row, int column, int out_row, int out_column, const Pooling& p) {
  return (row + p.top - out_row * p.stride_h) * p.kernel_w + column + p.left -
         out_column * p.stride_w;
}

// A winner is the cell that gave a maximum. backend/grids.py repeats this.
__device__ inline bool winners_are_bytes(const Pooling& p) {
  return p.kernel_h * p.kernel_w <= 256;
}

template <class Cell> __device__ void store(void* winners, long long at, const int (&cells)[V]) {
  Several<Cell> stored;
  EACH(i, V) stored.at[i] = cells[i];
  static_cast<Several<Cell>*>(winners)[at] = stored;
}

KERNEL max_pool(const Elements* x, Elements* y, void* winners, long long count, Pooling p) {
  const long long at = thread_index();
  if (at >= count) return;
  const Spot spot(at, p.out_height, p.out_width, p.channels);
  const Box box = window_of(spot.row, spot.column, p);
  float best[V];
  int cells[V];
  EACH(i, V) {
    best[i] = minus_infinity(), cells[i] = cell_of(box.top, box.left, spot.row, spot.column, p);
  }
  ROLLED for (int row = box.top; row < box.bottom; row++) {
    along(row, box, x, spot, p, [&](int column, const Elements& xs) {
      const int cell = cell_of(row, column, spot.row, spot.column, p);
      EACH(i, V) if (xs[i] > best[i] || xs[i] != xs[i]) best[i] = xs[i], cells[i] = cell;
    });
  }
  y[at] = elements_of([&](int i) { return best[i]; });
  if (winners_are_bytes(p)) store<unsigned char>(winners, at, cells);
  else store<int>(winners, at, cells);
}

KERNEL avg_pool(const Elements* x, Elements* y, long long count, Pooling p) {
  const long long at = thread_index();
  if (at >= count) return;
  const Spot spot(at, p.out_height, p.out_width, p.channels);
  const Box box = window_of(spot.row, spot.column, p);
  float total[V] = {};
  ROLLED for (int row = box.top; row < box.bottom; row++) {
    float of_row[V] = {};  // Keeps the rounding error of a global average small.
    along(row, box, x, spot, p, [&](int, const Elements& xs) { EACH(i, V) of_row[i] += xs[i]; });
    EACH(i, V) total[i] += of_row[i];
  }
  y[at] = elements_of([&](int i) { return total[i] / box.area(); });
}

// Each input gathers from the windows over it, so there are no atomics and the sum has one order.
template <class Add>
__device__ void gather(Elements* dx, long long count, const Pooling& p, Add add) {
  const long long at = thread_index();
  if (at >= count) return;
  const Spot spot(at, p.height, p.width, p.channels);
  const Box box = windows_over(spot.row, spot.column, p);
  float total[V] = {};
  ROLLED for (int row = box.top; row < box.bottom; row++) {
    ROLLED for (int column = box.left; column < box.right; column++)
      add(total, spot.at(row, column, p.out_height, p.out_width), row, column, spot);
  }
  dx[at] = elements_of([&](int i) { return total[i]; });
}

template <class Cell>
__device__ void gather_wins(const Elements* dy, const void* winners, Elements* dx, long long count,
                            const Pooling& p) {
  gather(dx, count, p, [&](float (&total)[V], long long at, int row, int column, const Spot& spot) {
    const Elements dys = dy[at];
    const Several<Cell> cells = static_cast<const Several<Cell>*>(winners)[at];
    const int cell = cell_of(spot.row, spot.column, row, column, p);
    EACH(i, V) total[i] += cells.at[i] == cell ? dys[i] : 0;
  });
}

KERNEL max_pool_grad(const Elements* dy, const void* winners, Elements* dx, long long count,
                     Pooling p) {
  if (winners_are_bytes(p)) gather_wins<unsigned char>(dy, winners, dx, count, p);
  else gather_wins<int>(dy, winners, dx, count, p);
}

KERNEL avg_pool_grad(const Elements* dy, Elements* dx, long long count, Pooling p) {
  gather(dx, count, p, [&](float (&total)[V], long long at, int row, int column, const Spot&) {
    const Elements dys = dy[at];
    const int area = window_of(row, column, p).area();
    EACH(i, V) total[i] += dys[i] / area;
  });
}
