/* What we use of oneDNN 3, and of the OpenMP runtime that it links. */
#include "dynlib.h"

typedef struct {
  int arg;
  void *memory;
} singa_dnnl_argument;

#define SINGA_DNNL_GEOMETRY const int64_t *, const int64_t *, const int64_t *, const int64_t *

#define SINGA_DNNL_FUNCTIONS(X)                                                                  \
  X(int, omp_get_max_threads, (void))                                                            \
  X(void, omp_set_num_threads, (int))                                                            \
  X(int, omp_get_dynamic, (void))                                                                \
  X(void, omp_set_dynamic, (int))                                                                \
  X(int, omp_get_thread_limit, (void))                                                           \
  X(int, omp_get_max_active_levels, (void))                                                      \
  X(const char *, dnnl_status2str, (int))                                                        \
  X(int, dnnl_get_effective_cpu_isa, (void))                                                     \
  X(int, dnnl_engine_create, (void **, int, size_t))                                             \
  X(int, dnnl_stream_create, (void **, void *, unsigned))                                        \
  X(int, dnnl_stream_destroy, (void *))                                                          \
  X(int, dnnl_memory_desc_create_with_strides,                                                   \
    (void **, int, const int64_t *, int, const int64_t *))                                       \
  X(int, dnnl_memory_desc_create_with_tag, (void **, int, const int64_t *, int, int))            \
  X(int, dnnl_memory_desc_clone, (void **, const void *))                                        \
  X(int, dnnl_memory_desc_equal, (const void *, const void *))                                   \
  X(size_t, dnnl_memory_desc_get_size, (const void *))                                           \
  X(int, dnnl_memory_desc_destroy, (void *))                                                     \
  X(int, dnnl_memory_create, (void **, const void *, void *, void *))                            \
  X(int, dnnl_memory_set_data_handle, (void *, void *))                                          \
  X(int, dnnl_memory_destroy, (void *))                                                          \
  X(int, dnnl_primitive_attr_create, (void **))                                                  \
  X(int, dnnl_primitive_attr_set_scratchpad_mode, (void *, int))                                 \
  X(int, dnnl_convolution_forward_primitive_desc_create,                                         \
    (void **, void *, int, int, const void *, const void *, const void *, const void *,          \
     SINGA_DNNL_GEOMETRY, const void *))                                                         \
  X(int, dnnl_convolution_backward_data_primitive_desc_create,                                   \
    (void **, void *, int, const void *, const void *, const void *, SINGA_DNNL_GEOMETRY,        \
     const void *, const void *))                                                                \
  X(int, dnnl_convolution_backward_weights_primitive_desc_create,                                \
    (void **, void *, int, const void *, const void *, const void *, const void *,               \
     SINGA_DNNL_GEOMETRY, const void *, const void *))                                           \
  X(int, dnnl_reorder_primitive_desc_create,                                                     \
    (void **, const void *, void *, const void *, void *, const void *))                         \
  X(const void *, dnnl_primitive_desc_query_md, (const void *, int, int))                        \
  X(int, dnnl_primitive_desc_destroy, (void *))                                                  \
  X(int, dnnl_primitive_create, (void **, const void *))                                         \
  X(int, dnnl_primitive_execute, (const void *, void *, int, const singa_dnnl_argument *))       \
  X(int, dnnl_primitive_destroy, (void *))                                                       \
  X(int, dnnl_sgemm,                                                                             \
    (char, char, int64_t, int64_t, int64_t, float, const float *, int64_t, const float *,        \
     int64_t, float, float *, int64_t))

#define SINGA_DNNL_CONSTANTS(X)          \
  X(dnnl_cpu, 1)                         \
  X(dnnl_stream_in_order, 1)             \
  X(dnnl_cpu_isa_avx512_core_bf16, 0xe7) \
  X(dnnl_bf16, 2)                        \
  X(dnnl_f32, 3)                         \
  X(dnnl_format_tag_any, 1)              \
  X(dnnl_forward_training, 64)           \
  X(dnnl_convolution_direct, 1)          \
  X(dnnl_scratchpad_mode_user, 1)        \
  X(dnnl_query_exec_arg_md, 255)         \
  X(DNNL_ARG_SRC, 1)                     \
  X(DNNL_ARG_DST, 17)                    \
  X(DNNL_ARG_WEIGHTS, 33)                \
  X(DNNL_ARG_BIAS, 41)                   \
  X(DNNL_ARG_SCRATCHPAD, 80)             \
  X(DNNL_ARG_DIFF_SRC, 129)              \
  X(DNNL_ARG_DIFF_DST, 145)              \
  X(DNNL_ARG_DIFF_WEIGHTS, 161)

SINGA_DECLARE(singa_load_dnnl, SINGA_DNNL_FUNCTIONS, SINGA_DNNL_CONSTANTS)
