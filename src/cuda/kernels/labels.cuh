// For the kernels that take classes or indices, which are int32 or float32.

// A double holds both exactly.
__device__ inline double exact_number(int bits, int is_float) {
  return is_float ? (double)__int_as_float(bits) : (double)bits;
}

__device__ inline float number(int bits, int is_float) {
  return is_float ? __int_as_float(bits) : (float)bits;
}

__device__ inline bool is_index(double value, int length) {
  return value >= 0 && value < length && value == floor(value);
}

// No class costs more than -log of the smallest normal float. Keeps a NaN.
__device__ inline float capped(float surprise) {
  return surprise > 87.336545f ? 87.336545f : surprise;
}

// `complaint` is two words of host memory, which cuda/memory.py reads once the first is set.
__device__ inline void complain(long long* complaint, long long limit, long long details) {
  complaint[1] = details;
  __threadfence_system();
  complaint[0] = limit;
}

__device__ inline void complain_of_label(long long* complaint, float label, long long row,
                                         int classes) {
  complain(complaint, classes, row << 32 | (unsigned)__float_as_int(label));
}

// The negative limit tells it from a label.
__device__ inline void complain_of_index(long long* complaint, double index, int length) {
  complain(complaint, -1 - (long long)length, __double_as_longlong(index));
}
