// Compile-time checks of our lists of functions and constants against the vendor's declarations.
#include <type_traits>

// How a value is passed. Our `int` stands for the vendor's enums, and `void *` for its handles.
template <class Ours, class Theirs> constexpr bool alike() {
  using std::is_pointer_v, std::is_void_v, std::remove_pointer_t;
  if constexpr (is_void_v<Ours> || is_void_v<Theirs>) {
    return is_void_v<Ours> && is_void_v<Theirs>;
  } else if constexpr (is_pointer_v<Ours> && is_pointer_v<Theirs>) {
    if constexpr (is_void_v<remove_pointer_t<Ours>>) return true;
    else return alike<remove_pointer_t<Ours>, remove_pointer_t<Theirs>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && is_pointer_v<Ours> == is_pointer_v<Theirs> &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs> &&
           std::is_class_v<Ours> == std::is_class_v<Theirs>;
  }
}

template <class R, class... P, class S, class... Q> constexpr bool agree(R (*)(P...), S (*)(Q...)) {
  if constexpr (sizeof...(P) != sizeof...(Q)) return false;
  else return alike<R, S>() && (alike<P, Q>() && ...);
}

#ifdef CUBLAS_API_H_
// For C++ its header adds an inline overload. The library's own takes a cublasComputeType_t.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void *, const void *, cudaDataType, int, const void *,
                              cudaDataType, int, const void *, void *, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);
constexpr GemmEx *exported(GemmEx *function) { return function; }
using BatchedEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                 int, const void *, const void *, cudaDataType, int, long long,
                                 const void *, cudaDataType, int, long long, const void *, void *,
                                 cudaDataType, int, long long, int, cublasComputeType_t,
                                 cublasGemmAlgo_t);
constexpr BatchedEx *exported(BatchedEx *function) { return function; }
#endif
template <class Function> constexpr Function *exported(Function *function) { return function; }

// A vendor's macro may turn a name into that of a newer version, which we must then ask for.
#define EXPANDED(name) #name
#define CHECK_FUNCTION(result, name, parameters)                                        \
  static_assert(agree(static_cast<result(*) parameters>(nullptr), exported(&name)) &&   \
                    __builtin_strcmp(#name, EXPANDED(name)) == 0,                       \
                "we misdeclare " #name);
#define CHECK_CONSTANT(name, value) static_assert(name == value, "we misdeclare " #name);
#define SINGA_DECLARE(loader, FUNCTIONS, CONSTANTS) \
  FUNCTIONS(CHECK_FUNCTION) CONSTANTS(CHECK_CONSTANT)
