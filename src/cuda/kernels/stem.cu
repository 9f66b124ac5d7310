// A convolution of stride 2 over at most 4 channels is one of stride 1 over blocks of 2 x 2 pixels,
// which have 16. These kernels rearrange its images and its weights alike.
#include "element.cuh"

struct Blocks {
  long long strides[4];  // Of the pixels, in NCHW order.
  int channels, height, width, top, left;
  int rows, columns;  // Of blocks.
};

// A thread for every V elements of the blocks. Padding and missing channels are zeros.
KERNEL space_to_depth(const float* pixels, Elements* blocks, long long count, Blocks b) {
  const long long at = thread_index(), block = at / (16 / V);
  if (at >= count) return;
  const long long image = block / (b.rows * b.columns);
  const int place = block - image * b.rows * b.columns, first = at % (16 / V) * V;
  const int top = place / b.columns * 2 - b.top, left = place % b.columns * 2 - b.left;
  pixels += image * b.strides[0];
  blocks[at] = elements_of([&](int i) {
    const int row = top + (first + i) / 8, column = left + (first + i) / 4 % 2, c = (first + i) % 4;
    const bool inside = row >= 0 && row < b.height && column >= 0 && column < b.width;
    return inside && c < b.channels
               ? pixels[c * b.strides[1] + row * b.strides[2] + column * b.strides[3]]
               : 0;
  });
}

// A thread for each element of the pixels, which are channels-last and have no padding.
KERNEL depth_to_space(const Element* blocks, float* pixels, long long size, Blocks b) {
  const long long at = thread_index(), pixel = at / b.channels, line = pixel / b.width;
  if (at >= size) return;
  const int row = line % b.height, column = pixel % b.width;
  const long long block = (line / b.height * b.rows + row / 2) * b.columns + column / 2;
  pixels[at] = value_of(blocks[block * 16 + row % 2 * 8 + column % 2 * 4 + at % b.channels]);
}
