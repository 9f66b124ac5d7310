// A cuDNN graph of small operations, each done by itself as cudnn_graph.h defines it, in the order
// of the list. It knows nothing of attention. It is compiled after cudnn.cpp.
#include <array>
#include <cmath>

#include "simulator.h"

namespace operations {

using Index = std::array<int64_t, 4>;

template <class Visit> void each_index(const Numbers& dims, Visit visit) {
  for (Index i{}; i[0] < dims[0]; i[0]++)
    for (i[1] = 0; i[1] < dims[1]; i[1]++)
      for (i[2] = 0; i[2] < dims[2]; i[2]++)
        for (i[3] = 0; i[3] < dims[3]; i[3]++) visit(i);
}

// A tensor in memory, or a virtual one in memory of its own. Either is held in its own type.
struct Array {
  Numbers dims, strides;
  int type;
  char* data;
  std::vector<char> own;

  size_t item() const {
    const bool narrow = type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16;
    return narrow ? 2 : type == CUDNN_DATA_INT64 ? 8 : 4;
  }
  size_t bytes() const {
    size_t last = 0;
    for (int axis = 0; axis < 4; axis++) last += (dims[axis] - 1) * strides[axis];
    return (last + 1) * item();
  }
  // The place for an index of a tensor with these lengths, which are multiples of this one's.
  size_t place(const Index& i, const Numbers& of) const {
    size_t at = 0;
    for (int axis = 0; axis < 4; axis++) at += i[axis] / (of[axis] / dims[axis]) * strides[axis];
    return at;
  }
  float get(size_t at) const {
    if (type == CUDNN_DATA_HALF) return ((_Float16*)data)[at];
    return Values{data, type == CUDNN_DATA_BFLOAT16}[at];
  }
  float operator[](const Index& i) const { return get(place(i, dims)); }
  void set(const Index& i, float value) {
    if (type == CUDNN_DATA_HALF) ((_Float16*)data)[place(i, dims)] = value;
    else Values{data, type == CUDNN_DATA_BFLOAT16}.set(place(i, dims), value);
  }
};

struct Run {
  const Descriptor& pack;
  std::map<int64_t, Array> arrays;

  Array& of(const Descriptor& operation, int name) {
    auto& tensor = operation.child(name);
    const int64_t id = tensor[CUDNN_ATTR_TENSOR_UNIQUE_ID];
    if (arrays.count(id)) return arrays[id];
    Array& array = arrays[id] = {tensor.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS),
                                 tensor.attributes.at(CUDNN_ATTR_TENSOR_STRIDES),
                                 int(tensor[CUDNN_ATTR_TENSOR_DATA_TYPE])};
    array.own.assign(array.bytes(), -1);  // NaNs.
    array.data = array.own.data();
    if (tensor[CUDNN_ATTR_TENSOR_IS_VIRTUAL]) return array;
    auto& ids = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto& addresses = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    char* address = (char*)addresses.at(std::find(ids.begin(), ids.end(), id) - ids.begin());
    if (size_t(address) % tensor[CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT]) fail("a tensor is misaligned");
    else if (on_gpu(address, array.bytes()) == tensor[CUDNN_ATTR_TENSOR_IS_BY_VALUE])
      fail("a tensor is not on this GPU, or a number is");
    else array.data = address;
    return array;
  }

  int pointwise(const Descriptor& operation) {
    auto& function = operation.child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    Array& y = of(operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    std::vector<Array*> operands;
    for (int name : {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                     CUDNN_ATTR_OPERATION_POINTWISE_TDESC})
      if (operation.attributes.count(name)) operands.push_back(&of(operation, name));
    auto value = [&, mode = function[CUDNN_ATTR_POINTWISE_MODE]](const Index& i) -> float {
      auto x = [&](int n) { return operands.at(n)->get(operands[n]->place(i, y.dims)); };
      switch (mode) {
        case CUDNN_POINTWISE_ADD: return x(0) + x(1);
        case CUDNN_POINTWISE_SUB: return x(0) - x(1);
        case CUDNN_POINTWISE_MUL: return x(0) * x(1);
        case CUDNN_POINTWISE_DIV: return x(0) / x(1);
        case CUDNN_POINTWISE_EXP: return std::exp(x(0));
        case CUDNN_POINTWISE_LOG: return std::log(x(0));
        case CUDNN_POINTWISE_IDENTITY: return x(0);
        case CUDNN_POINTWISE_CMP_GE: return x(0) >= x(1);
        case CUDNN_POINTWISE_GEN_INDEX: return i[function[CUDNN_ATTR_POINTWISE_AXIS]];
        case CUDNN_POINTWISE_BINARY_SELECT: return x(2) ? x(0) : x(1);
        default: return fail("a function is not simulated");
      }
    };
    each_index(y.dims, [&](const Index& i) { y.set(i, value(i)); });
    return 0;
  }

  int matmul(const Descriptor& operation) {
    Array &a = of(operation, CUDNN_ATTR_OPERATION_MATMUL_ADESC),
          &b = of(operation, CUDNN_ATTR_OPERATION_MATMUL_BDESC),
          &c = of(operation, CUDNN_ATTR_OPERATION_MATMUL_CDESC);
    REQUIRE(a.dims[3] == b.dims[2] && c.dims == Numbers({a.dims[0], a.dims[1], a.dims[2], b.dims[3]}),
            "the shapes do not fit");
    for (Array* each : {&a, &b, &c})
      for (int64_t stride : each->strides)
        REQUIRE(each->item() > 2 || each->data == each->own.data() || stride == 1 || stride % 8 == 0,
                "rows are misaligned");
    each_index(c.dims, [&](const Index& i) {
      const int64_t head = i[1] / (a.dims[1] / b.dims[1]);
      double sum = 0;
      for (int64_t k = 0; k < a.dims[3]; k++)
        sum += double(a[{i[0], i[1], i[2], k}]) * b[{i[0], head, k, i[3]}];
      c.set(i, sum);
    });
    return 0;
  }

  int reduce(const Descriptor& operation) {
    Array &x = of(operation, CUDNN_ATTR_OPERATION_REDUCTION_XDESC),
          &y = of(operation, CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
    auto& how = operation.child(CUDNN_ATTR_OPERATION_REDUCTION_DESC);
    const bool is_sum = how[CUDNN_ATTR_REDUCTION_OPERATOR] == CUDNN_REDUCE_TENSOR_ADD;
    std::vector<double> totals(y.bytes() / y.item(), is_sum ? 0 : -INFINITY);
    each_index(x.dims, [&](const Index& i) {
      double& total = totals[y.place(i, x.dims)];
      total = is_sum ? total + x[i] : std::fmax(total, x[i]);
    });
    each_index(y.dims, [&](const Index& i) { y.set(i, totals[y.place(i, y.dims)]); });
    return 0;
  }

  // The same places, under other lengths and strides.
  int reshape(const Descriptor& operation) {
    Array &x = of(operation, CUDNN_ATTR_OPERATION_RESHAPE_XDESC),
          &y = of(operation, CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
    REQUIRE(x.bytes() / x.item() == y.bytes() / y.item(), "the sizes differ");
    each_index(y.dims, [&](const Index& i) { y.set(i, x.get(y.place(i, y.dims))); });
    return 0;
  }

  // Not cuDNN's generator, but as there each value depends on the seed, the offset and its index.
  int bernoulli(const Descriptor& operation) {
    Array& y = of(operation, CUDNN_ATTR_OPERATION_RNG_YDESC);
    auto& how = operation.child(CUDNN_ATTR_OPERATION_RNG_DESC);
    double chance;
    memcpy(&chance, &how.attributes.at(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY).at(0), 8);
    uint64_t state = *(uint64_t*)of(operation, CUDNN_ATTR_OPERATION_RNG_SEED).data ^
                     *(uint64_t*)of(operation, CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC).data;
    each_index(y.dims, [&](const Index& i) {
      state = state * 6364136223846793005u + 1442695040888963407u;
      y.set(i, std::ldexp(double(state), -64) < chance);
    });
    return 0;
  }

  int operator()(const Descriptor& operation) {
    switch (operation.kind) {
      case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: return pointwise(operation);
      case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: return matmul(operation);
      case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: return reduce(operation);
      case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: return reshape(operation);
      case CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR: return bernoulli(operation);
      default: return fail("an operation is not simulated");
    }
  }
};

}  // namespace operations

static int run_operations(const Descriptor& graph, const Descriptor& pack, LibraryHandle& library) {
  auto& listed = graph.attributes.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  record("cudnnBackendExecute operations=%d stream=%d", int(listed.size()),
         stream_of(library.stream).id);
  operations::Run run{pack};
  for (int64_t each : listed)
    if (run(*reinterpret_cast<Descriptor*>(each)) || !fault.empty()) return FAULTED;
  return 0;
}
