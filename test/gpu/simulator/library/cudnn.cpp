// cuDNN's graph API, and graphs of one convolution. It is compiled after cublas.cpp.
#include "simulator.h"

using Numbers = std::vector<int64_t>;

struct Descriptor {
  int kind;
  bool finalized = false;
  std::map<int, Numbers> attributes;

  int64_t operator[](int name) const { return attributes.at(name).at(0); }
  const Descriptor& child(int name) const { return *reinterpret_cast<Descriptor*>((*this)[name]); }
};

// What the heuristic lists. Before the plain engine come all those that a caller should pass over.
struct Engine {
  int index;
  Numbers notes;
  int64_t workspace;
};
constexpr int REFUSING_ENGINE = 3, FAILING_ENGINE = 7, NOT_SUPPORTED = 3000;
static const std::vector<Engine> ENGINES = {
    {1, {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC}, 0},
    {2, {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}, 0},
    {REFUSING_ENGINE, {}, 0},
    {4, {}, 1ll << 40},
    {6, {CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION}, 0},
    {FAILING_ENGINE, {}, 0},  // Its plan builds, but does not run.
    {5, {CUDNN_NUMERICAL_NOTE_TENSOR_CORE}, 0},
    {17, {}, 0},
    {0, {}, 1000},
};
// An engine's configuration holds these too, under numbers that cuDNN does not use.
constexpr int GRAPH = -1, ENGINE = -2;

static size_t element_size(int type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN: return 1;
    case CUDNN_TYPE_HANDLE: case CUDNN_TYPE_INT64: case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR: case CUDNN_TYPE_DOUBLE: return 8;
    default: return 4;
  }
}

const char* cudnnGetErrorString(int status) {
  return status == NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_BAD_PARAM";
}

void cudnnGetLastErrorString(char* text, size_t size) { snprintf(text, size, "%s", fault.c_str()); }
size_t cudnnGetVersion() { return 92900; }
int cudnnCreate(void** handle) { return cublasCreate_v2(handle); }
int cudnnSetStream(void* handle, void* stream) { return cublasSetStream_v2(handle, stream); }

int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
  *descriptor = new Descriptor{kind};
  return 0;
}

int cudnnBackendDestroyDescriptor(void* descriptor) {
  delete static_cast<Descriptor*>(descriptor);
  return 0;
}

int cudnnBackendSetAttribute(void* handle, int name, int type, int64_t count, const void* values) {
  ENTER;
  auto& descriptor = *static_cast<Descriptor*>(handle);
  REQUIRE(!descriptor.finalized, "the descriptor is finalized");
  Numbers& numbers = descriptor.attributes[name] = Numbers(count);
  for (int i = 0; i < count; i++) {
    memcpy(&numbers[i], (const char*)values + i * element_size(type), element_size(type));
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR)
      REQUIRE(reinterpret_cast<Descriptor*>(numbers[i])->finalized, "a part is not finalized");
  }
  return 0;
}

int cudnnBackendFinalize(void* handle) {
  ENTER;
  auto& descriptor = *static_cast<Descriptor*>(handle);
  if (descriptor.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    auto& engine = ENGINES[descriptor.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)[ENGINE]];
    if (engine.index == REFUSING_ENGINE) return NOT_SUPPORTED;
    descriptor.attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] = {engine.workspace};
  }
  if (descriptor.kind == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && getenv("SIMULATOR_ONLY_FALLBACK"))
    if (descriptor[CUDNN_ATTR_ENGINEHEUR_MODE] != CUDNN_HEUR_MODE_FALLBACK) return NOT_SUPPORTED;
  descriptor.finalized = true;
  return 0;
}

int cudnnBackendGetAttribute(void* handle, int name, int type, int64_t room, int64_t* count,
                             void* values) {
  ENTER;
  auto& descriptor = *static_cast<Descriptor*>(handle);
  auto blanks = static_cast<Descriptor**>(values);
  REQUIRE(descriptor.finalized, "the descriptor is not finalized");
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = std::min<int64_t>(room, ENGINES.size());
    for (int i = 0; i < *count; i++) {
      REQUIRE(blanks[i]->kind == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, "not a configuration");
      int64_t graph = descriptor[CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH];
      *blanks[i] = {blanks[i]->kind, true, {{GRAPH, {graph}}, {ENGINE, {i}}}};
    }
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    REQUIRE(blanks[0]->kind == CUDNN_BACKEND_ENGINE_DESCRIPTOR, "not an engine");
    auto& engine = ENGINES[descriptor[ENGINE]];
    *count = blanks[0]->finalized = true;
    blanks[0]->attributes = {{CUDNN_ATTR_ENGINE_GLOBAL_INDEX, {engine.index}},
                             {CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, engine.notes}};
  } else {
    REQUIRE(descriptor.attributes.count(name), "no such attribute");
    auto& numbers = descriptor.attributes[name];
    *count = std::min<int64_t>(room, numbers.size());
    for (int i = 0; i < *count; i++)
      memcpy((char*)values + i * element_size(type), &numbers[i], element_size(type));
  }
  return 0;
}

// The names that a pass gives to its parts.
#define PART(pass, part) CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##part
#define PASS(descriptor, pass, x, w, y)                                          \
  {CUDNN_BACKEND_OPERATION_CONVOLUTION_##descriptor##_DESCRIPTOR,                \
   {#pass, PART(pass, CONV_DESC), {PART(pass, x), PART(pass, w), PART(pass, y)}, \
    PART(pass, ALPHA), PART(pass, BETA)}}
struct Pass {
  std::string name;
  int geometry, tensors[3], alpha, beta;
};
static const std::map<int, Pass> PASSES = {PASS(FORWARD, FORWARD, X, W, Y),
                                           PASS(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                                           PASS(BACKWARD_FILTER, BWD_FILTER, X, DW, DY)};

struct Image {
  Values values;
  int64_t n, c, h, w;
  size_t size() const { return n * c * h * w; }
  std::vector<float> floats() const {
    std::vector<float> result(size());
    for (size_t i = 0; i < size(); i++) result[i] = values[i];
    return result;
  }
  size_t at(int i, int row, int column) const { return ((i * h + row) * w + column) * c; }
};

// Calls `visit` with the places in x, w and y of each run of products, one group's channels long.
template <class Visit>
static void each_product(Image x, Image w, Image y, const Descriptor& geometry, Visit visit) {
  auto& stride = geometry.attributes.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  auto& dilation = geometry.attributes.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
  auto& padding = geometry.attributes.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  const int outputs_of_group = y.c / (x.c / w.c);
  for (int pixel = 0; pixel < y.n * y.h * y.w; pixel++) {
    for (int cell = 0; cell < w.h * w.w; cell++) {
      int row = pixel / y.w % y.h * stride[0] + cell / w.w * dilation[0] - padding[0];
      int column = pixel % y.w * stride[1] + cell % w.w * dilation[1] - padding[1];
      if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
      size_t input = x.at(pixel / (y.h * y.w), row, column);
      for (int k = 0; k < y.c; k++)
        visit(input + k / outputs_of_group * w.c, w.at(k, 0, cell), pixel * y.c + k);
    }
  }
}

static bool runs(void* plan) {
  auto& config = static_cast<Descriptor*>(plan)->child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  return ENGINES[config[ENGINE]].index != FAILING_ENGINE && !getenv("SIMULATOR_NO_ENGINE_RUNS");
}

// In cudnn_operations.cpp.
static int run_operations(const Descriptor& graph, const Descriptor& pack, LibraryHandle& library);

int cudnnBackendExecute(void* handle, void* plan, void* variants) {
  ENTER;
  auto& config = static_cast<Descriptor*>(plan)->child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  auto& operation = config.child(GRAPH).child(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  auto& pack = *static_cast<Descriptor*>(variants);
  auto& engine = ENGINES[config[ENGINE]];
  auto workspace = reinterpret_cast<void*>(pack[CUDNN_ATTR_VARIANT_PACK_WORKSPACE]);
  auto& library = *static_cast<LibraryHandle*>(handle);
  REQUIRE(library.gpu == current_gpu, "the handle is another GPU's");
  REQUIRE(on_gpu(workspace, engine.workspace), "the workspace is too small");
  if (!PASSES.count(operation.kind)) return run_operations(config.child(GRAPH), pack, library);
  auto& pass = PASSES.at(operation.kind);
  auto& geometry = operation.child(pass.geometry);
  REQUIRE(operation[pass.alpha] == 0x3f800000 && !operation[pass.beta], "not simulated");
  REQUIRE(geometry[CUDNN_ATTR_CONVOLUTION_CONV_MODE] == CUDNN_CROSS_CORRELATION, "not simulated");
  REQUIRE(geometry[CUDNN_ATTR_CONVOLUTION_COMP_TYPE] == CUDNN_DATA_FLOAT, "not simulated");

  Image images[3];
  const int type = operation.child(pass.tensors[0])[CUDNN_ATTR_TENSOR_DATA_TYPE];
  const bool bf16 = type == CUDNN_DATA_BFLOAT16;
  for (int i = 0; i < 3; i++) {
    auto& tensor = operation.child(pass.tensors[i]);
    auto &ids = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto &d = tensor.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS);
    int64_t id = tensor[CUDNN_ATTR_TENSOR_UNIQUE_ID];
    size_t place = std::find(ids.begin(), ids.end(), id) - ids.begin();
    int64_t address = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(place);
    Numbers channels_last = {d[1] * d[2] * d[3], 1, d[1] * d[3], d[1]};
    images[i] = {{reinterpret_cast<void*>(address), bf16}, d[0], d[1], d[2], d[3]};
    const Values values = images[i].values;
    REQUIRE(tensor[CUDNN_ATTR_TENSOR_DATA_TYPE] == type, "the tensors differ in type");
    REQUIRE(tensor.attributes.at(CUDNN_ATTR_TENSOR_STRIDES) == channels_last, "not simulated");
    REQUIRE(address % tensor[CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT] == 0, "a tensor is misaligned");
    REQUIRE(on_gpu(values.data, values.bytes(images[i].size())), "a tensor is not on this GPU");
  }
  const Image x = images[0], w = images[1], y = images[2];
  REQUIRE(x.n == y.n && w.n == y.c && x.c % w.c == 0 && y.c % (x.c / w.c) == 0, "wrong channels");
  for (int axis : {0, 1}) {
    auto of = [&](int name) { return geometry.attributes.at(name).at(axis); };
    int64_t room = (axis ? x.w : x.h) + of(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS) +
                   of(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS) -
                   ((axis ? w.w : w.h) - 1) * of(CUDNN_ATTR_CONVOLUTION_DILATIONS) - 1;
    int64_t outputs = room / of(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES) + 1;
    REQUIRE(outputs == (axis ? y.w : y.h), "wrong size");
  }
  record("cudnnBackendExecute direction=%s engine=%d type=%s channels=%d stream=%d",
         pass.name.c_str(), engine.index, bf16 ? "bf16" : "float", int(x.c),
         stream_of(library.stream).id);

  const int wanted = pass.name == "BWD_DATA" ? 0 : pass.name == "BWD_FILTER" ? 1 : 2;
  const std::vector<float> xs = x.floats(), ws = w.floats(), ys = y.floats();
  std::vector<double> sums(images[wanted].size());
  each_product(x, w, y, geometry, [&](size_t i, size_t j, size_t k) {
    double dot = 0, dy = ys[k];
    if (wanted == 0) for (int c = 0; c < w.c; c++) sums[i + c] += dy * ws[j + c];
    if (wanted == 1) for (int c = 0; c < w.c; c++) sums[j + c] += dy * xs[i + c];
    if (wanted == 2) for (int c = 0; c < w.c; c++) dot += double(xs[i + c]) * ws[j + c];
    if (wanted == 2) sums[k] += dot;
  });
  for (size_t i = 0; i < sums.size(); i++) images[wanted].values.set(i, sums[i]);
  return 0;
}
