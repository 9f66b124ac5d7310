// Stream capture, in CUDA's relaxed mode, and the launch of a graph.
//
// A node is a call with its arguments frozen. A launch makes the calls in their order, on the
// streams that they were captured on, so an exchange stays unfinished until it is waited for.
#include "simulator.h"

constexpr int UNSUPPORTED = 900, INVALIDATED = 901, UNJOINED = 904, ISOLATION = 905;

struct Node {
  Stream* stream;
  Call call;
  int python_call;  // If there is no call: the number of one that the simulated CuPy keeps.
};

struct Graph {
  Stream* origin;
  std::vector<Node> nodes;
  std::vector<Stream*> streams;
  std::string problem;
  bool ended = false;
};

static Graph* open_capture;

int invalidate(Graph* graph, const std::string& why, int status) {
  if (graph->problem.empty()) graph->problem = why;
  capture_error = "simulator: " + why;
  return status ? status : UNSUPPORTED;
}

static int add_node(Stream& stream, Call call, int python_call, bool is_work) {
  Graph* graph = stream.capture;
  if (!graph) {  // CUDA lets this pass beside a non-blocking stream, but the graph lacks the work.
    if (!open_capture || stream.id || stream.gpu != open_capture->origin->gpu) return NOT_CAPTURED;
    return invalidate(open_capture, "the legacy stream was used during a capture");
  }
  if (!graph->problem.empty()) return invalidate(graph, graph->problem, INVALIDATED);
  if (is_work) stream.follows[stream.id] = graph->nodes.size() + 1;
  graph->nodes.push_back({&stream, std::move(call), python_call});
  return 0;
}

int capture(void* stream, Call call) { return add_node(stream_of(stream), call, -1, true); }

extern "C" int sim_capture_python_call(void* stream, int number) {
  ENTER;
  return add_node(stream_of(stream), nullptr, number, true);
}

extern "C" bool sim_is_capturing(void* stream) { return stream_of(stream).capture; }

int capture_record(Event& event, Stream& stream) {
  event.point = stream;
  event.twin = std::make_shared<Event>(Event{event.id, {0, stream.gpu, {}}});
  auto again = [twin = event.twin](void* on) { return cuEventRecord(twin.get(), on); };
  return add_node(stream, again, -1, false);
}

int capture_wait(Stream& stream, Event& event) {
  Graph* graph = event.point.capture;
  if (!graph) return invalidate(stream.capture, "a capture waits for work outside it", ISOLATION);
  if (graph->ended) return fail("a stream waits for an event of a capture that has ended");
  if (!stream.id) return invalidate(graph, "the legacy stream was used during a capture");
  if (!stream.capture) stream.capture = graph, graph->streams.push_back(&stream);
  for (auto [id, node] : event.point.follows)
    stream.follows[id] = std::max(stream.follows[id], node);
  auto again = [twin = event.twin](void* on) { return cuStreamWaitEvent(on, twin.get(), 0); };
  return add_node(stream, again, -1, false);
}

extern "C" int sim_begin_capture(void* handle) {
  ENTER;
  REQUIRE(handle, "the legacy stream cannot be captured");
  REQUIRE(!open_capture, "not simulated");
  Stream& stream = stream_of(handle);
  record("cuStreamBeginCapture stream=%d", stream.id);
  stream.capture = open_capture = new Graph{&stream, {}, {&stream}};
  return 0;
}

extern "C" int sim_end_capture(void* handle, Graph** result) {
  ENTER;
  Graph* graph = *result = stream_of(handle).capture;
  REQUIRE(graph && graph->origin == handle, "the stream did not begin a capture");
  int status = graph->problem.empty() ? 0 : invalidate(graph, graph->problem, INVALIDATED);
  for (Stream* each : graph->streams)
    if (!status && graph->origin->follows[each->id] < each->follows[each->id])
      status = invalidate(graph, "a forked stream has not joined the capture", UNJOINED);
  for (Stream* each : graph->streams) each->capture = nullptr, each->follows.clear();
  graph->ended = true, open_capture = nullptr;
  return status;
}

// Runs from node `*next` to the end, or past a call of Python's, which it leaves in `*python_call`.
extern "C" int sim_run_graph(Graph* graph, void* stream, size_t* next, int* python_call) {
  ENTER;
  REQUIRE(!open_capture, "not simulated");
  REQUIRE(graph->origin->gpu == current_gpu, "the graph is another GPU's");
  if (!*next)
    record("cuGraphLaunch nodes=%zu stream=%d", graph->nodes.size(), stream_of(stream).id);
  int status = 0;
  in_graph = true;
  for (*python_call = -1; !status && *python_call < 0 && *next < graph->nodes.size(); ++*next) {
    Node& node = graph->nodes[*next];
    if (node.call) status = node.call(node.stream == graph->origin ? stream : node.stream);
    else *python_call = node.python_call;
  }
  in_graph = false;
  return status;
}

// The libraries' calls that launch work.
#undef cublasGemmEx
#undef cudnnBackendExecute

int cublasGemmEx(void* handle, int op_a, int op_b, int m, int n, int k, const void* alpha,
                 const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                 const void* beta, void* c, int c_type, int ldc, int compute_type, int algorithm) {
  ENTER;
  auto library = *static_cast<LibraryHandle*>(handle);
  auto run = [=, alpha = *(const float*)alpha, beta = *(const float*)beta](void* on) mutable {
    library.stream = on;
    return run_gemm(&library, op_a, op_b, m, n, k, &alpha, a, a_type, lda, b, b_type, ldb, &beta, c,
                    c_type, ldc, compute_type, algorithm);
  };
  CAPTURE(library.stream, run);
  return run(library.stream);
}

int cublasGemmStridedBatchedEx(void* handle, int op_a, int op_b, int m, int n, int k,
                               const void* alpha, const void* a, int a_type, int lda,
                               long long a_step, const void* b, int b_type, int ldb,
                               long long b_step, const void* beta, void* c, int c_type, int ldc,
                               long long c_step, int count, int compute_type, int algorithm) {
  ENTER;
  REQUIRE(count == 1 || c_step >= (n - 1ll) * ldc + m, "the results overlap");
  const int size = a_type == CUDA_R_16BF ? 2 : 4;
  for (int i = 0; i < count; i++)
    if (int status = cublasGemmEx(handle, op_a, op_b, m, n, k, alpha,
                                  (const char*)a + i * a_step * size, a_type, lda,
                                  (const char*)b + i * b_step * size, b_type, ldb, beta,
                                  (float*)c + i * c_step, c_type, ldc, compute_type, algorithm))
      return status;
  return 0;
}

int cublasSgemm_v2(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c,
                   int ldc) {
  return cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, CUDA_R_32F, lda, b, CUDA_R_32F, ldb,
                      beta, c, CUDA_R_32F, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

int cudnnBackendExecute(void* handle, void* plan, void* variants) {
  ENTER;
  if (!runs(plan)) return NOT_SUPPORTED;
  auto library = *static_cast<LibraryHandle*>(handle);
  auto run = [=, pack = *static_cast<Descriptor*>(variants)](void* on) mutable {
    library.stream = on;
    return run_plan(&library, plan, &pack);
  };
  CAPTURE(library.stream, run);
  return run(library.stream);
}
