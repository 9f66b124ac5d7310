// NCCL between the processes of one host, through files. An id is the name of their folder.
//
// Tests cause trouble through variables, which they may set while a rank runs:
//   SIMULATOR_FAILING_RANK  That rank's ncclCommInitRank returns a status that no NCCL has yet.
//   SIMULATOR_LINK          No exchange ends. With "reset" NCCL reports it; with "silent" not.
//   SIMULATOR_HANG_IN       The function of that name never returns.
// How each rank ended its communicator shows as a file, RANK.aborted or RANK.destroyed.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <set>
#include <sstream>

#include "simulator.h"

constexpr int INVALID_USAGE = 5, REMOTE_ERROR = 6, PATIENCE_MS = 60000;
constexpr int QUERIES_IN_VAIN = 20;  // So that asking once does not pass for waiting.

static bool is_set_to(const char* variable, const char* value) {
  const char* found = getenv(variable);
  return found && !strcmp(found, value);
}

// Any of the real functions may block, which must not stop Python's other threads.
static void may_block(const char* function) {
  static auto holds_gil = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
  if (holds_gil && holds_gil()) {
    std::lock_guard lock(one_at_a_time);
    fail(std::string(function) + " was called with the GIL");
  }
  while (is_set_to("SIMULATOR_HANG_IN", function)) pause();
}

struct Communicator {
  std::string folder;
  int rank, size, gpu;
  int presence;  // A file that is locked for as long as this rank takes part.
  int rounds = 0;

  std::string path(int round, int from, int to) const {
    auto text = [](int number) { return "-" + std::to_string(number); };
    return folder + "/message" + text(round) + text(from) + text(to);
  }

  std::string presence_path(int of) const { return folder + "/rank-" + std::to_string(of); }

  void end(const char* how) const {
    std::ofstream(folder + "/" + std::to_string(rank) + "." + how).close();
    close(presence);
  }

  bool has_left(int peer) const {
    int file = open(presence_path(peer).c_str(), O_RDONLY);
    bool left = file >= 0 && flock(file, LOCK_SH | LOCK_NB) == 0;
    close(file);
    return left;
  }

  int send_to_all(const std::string& message) {
    std::string draft = path(rounds, rank, -1);
    std::ofstream(draft) << message;
    for (int peer = 0; peer < size; peer++)
      if (link(draft.c_str(), path(rounds, rank, peer).c_str())) fail("cannot write " + draft);
    unlink(draft.c_str());
    return rounds++;
  }

  // Every rank's message, or none.
  std::vector<std::string> receive(int round, bool wait) const {
    for (int peer = 0, waited = 0; peer < size; peer++) {
      auto absent = [&] { return access(path(round, peer, rank).c_str(), F_OK); };
      while (wait && absent() && (round == 0 || !has_left(peer)) && waited++ < PATIENCE_MS)
        usleep(1000);
      if (absent()) return {};
    }
    std::vector<std::string> messages;
    for (int peer = 0; peer < size; peer++) {
      std::ostringstream text;
      text << std::ifstream(path(round, peer, rank)).rdbuf();
      messages.push_back(text.str());
      unlink(path(round, peer, rank).c_str());
    }
    return messages;
  }
};

enum Kind { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST };  // Plus the root, for the last.

struct Exchange {
  Communicator* communicator;
  int round, type, kind;
  char* target;
  size_t bytes, sent;
  int queries = 0;
};

static std::set<std::shared_ptr<Exchange>> in_flight;

bool is_being_exchanged(const char* start, size_t size) {
  for (auto& each : in_flight)
    if (each->target < start + size && start < each->target + each->bytes) return true;
  return false;
}

template <class T> static void add_up(Exchange& exchange, const std::vector<std::string>& parts) {
  size_t start = exchange.kind == REDUCE_SCATTER ? exchange.communicator->rank * exchange.bytes : 0;
  for (size_t i = 0; i < exchange.bytes / sizeof(T); i++) {
    T sum = reinterpret_cast<const T*>(parts[0].data() + start)[i];
    for (size_t rank = 1; rank < parts.size(); rank++)
      sum = T(sum + reinterpret_cast<const T*>(parts[rank].data() + start)[i]);
    reinterpret_cast<T*>(exchange.target)[i] = sum;
  }
}

bool finish(Exchange& exchange, bool wait) {
  auto found = std::find_if(in_flight.begin(), in_flight.end(),
                            [&](auto& each) { return each.get() == &exchange; });
  if (found == in_flight.end()) return true;
  if (getenv("SIMULATOR_LINK")) return false;
  if (!wait && exchange.queries++ < QUERIES_IN_VAIN) return false;
  auto parts = exchange.communicator->receive(exchange.round, wait);
  if (parts.empty()) return false;
  for (auto& part : parts)
    if (part.size() != exchange.sent + 3 || part.back() != exchange.type ||
        part[exchange.sent + 1] != exchange.kind)
      return fail("the ranks' exchanges differ in size or type");
  for (auto& part : parts)
    if (part[exchange.sent] != parts[0][exchange.sent])
      return fail("only some ranks have captured an exchange");
  if (std::string(exchange.target, exchange.bytes) != std::string(exchange.bytes, '\xff'))
    return fail("a buffer was written during its exchange");
  if (exchange.kind == ALL_GATHER)
    for (size_t rank = 0; rank < parts.size(); rank++)
      parts[rank].copy(exchange.target + rank * exchange.sent, exchange.sent);
  else if (exchange.kind >= BROADCAST)
    parts.at(exchange.kind - BROADCAST).copy(exchange.target, exchange.sent);
  else if (exchange.type == ncclFloat32) add_up<float>(exchange, parts);
  else if (exchange.type == ncclFloat16) add_up<_Float16>(exchange, parts);
  else add_up<uint32_t>(exchange, parts);
  in_flight.erase(found);
  return true;
}

const char* ncclGetErrorString(int status) {
  may_block(__func__);
  if (status == REMOTE_ERROR) return "remote process exited or there was a network error";
  return status == INVALID_USAGE ? "invalid usage" : "internal error";
}

const char* ncclGetLastError(void*) { return may_block(__func__), fault.c_str(); }
int ncclGetVersion(int* version) { return may_block(__func__), *version = 20000, 0; }

int ncclCommGetAsyncError(void*, int* status) {
  may_block(__func__);
  return *status = is_set_to("SIMULATOR_LINK", "reset") ? REMOTE_ERROR : 0, 0;
}

int ncclGetUniqueId(singa_nccl_id* id) {
  may_block(__func__);
  ENTER;
  std::string folder = getenv("SIMULATOR_SCRATCH") + std::string("/nccl-XXXXXX");
  REQUIRE(mkdtemp(folder.data()), "cannot make " + folder);
  *id = {};  // A real id has zeros before its end too.
  folder.copy(id->bytes + sizeof id->bytes - 6, 6, folder.size() - 6);
  return 0;
}

int ncclCommInitRank(void** handle, int size, singa_nccl_id id, int rank) {
  may_block(__func__);
  ENTER;
  if (const char* failing = getenv("SIMULATOR_FAILING_RANK"); failing && atoi(failing) == rank)
    return 99;
  std::string name = "/nccl-" + std::string(id.bytes + sizeof id.bytes - 6, 6);
  auto self = new Communicator{getenv("SIMULATOR_SCRATCH") + name, rank, size, current_gpu};
  self->presence = open(self->presence_path(rank).c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  REQUIRE(self->presence >= 0 && !flock(self->presence, LOCK_EX), "a wrong id or rank");
  const char* host = getenv("NCCL_HOSTID");
  record("ncclCommInitRank rank=%d size=%d gpu=%d", rank, size, current_gpu);
  int round = self->send_to_all(std::to_string(current_gpu) + " on " + (host ? host : "this host"));
  auto places = self->receive(round, true);
  REQUIRE(!places.empty(), "a rank did not come");
  if (std::set(places.begin(), places.end()).size() < places.size()) return INVALID_USAGE;
  *handle = self;
  return 0;
}

static int exchange(const char* name, int kind, const void* from, void* to, size_t count, int type,
                    int op, void* handle, void* stream_handle) {
  if (!in_graph) may_block(name);
  ENTER;
  auto self = static_cast<Communicator*>(handle);
  Stream& stream = stream_of(stream_handle);
  auto source = static_cast<const char*>(from);
  auto target = static_cast<char*>(to);
  size_t part = count * (type == ncclFloat16 ? 2 : 4), own = part * self->rank;
  size_t sent = kind == REDUCE_SCATTER ? part * self->size : part;
  size_t bytes = kind == ALL_GATHER ? part * self->size : part;
  REQUIRE(op == ncclSum && stream.id, "not simulated");
  REQUIRE(stream.gpu == self->gpu, "the stream is another GPU's");
  REQUIRE(on_gpu(source, sent) && on_gpu(target, bytes), "a buffer is not on this GPU");
  bool in_place = source + (sent > part ? own : 0) == target + (bytes > part ? own : 0);
  REQUIRE(in_place || source + sent <= target || target + bytes <= source, "the buffers overlap");
  CAPTURE(stream_handle,
          [=](void* on) { return exchange(name, kind, from, to, count, type, op, handle, on); });
  record("%s address=%zu count=%zu stream=%d", name, size_t(target), count, stream.id);
  if (is_being_exchanged(source, sent))
    for (auto& earlier : stream.unfinished) finish(*earlier, true);
  int round = self->send_to_all(std::string(source, sent) + char(in_graph) + char(kind) + char(type));
  memset(target, 0xff, bytes);
  auto begun = std::make_shared<Exchange>(Exchange{self, round, type, kind, target, bytes, sent});
  auto& queue = stream.unfinished;
  while (!queue.empty() && !in_flight.count(queue.front())) queue.erase(queue.begin());
  in_flight.insert(begun), queue.push_back(begun);
  return 0;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, void* comm, void* on) {
  return exchange(__func__, ALL_REDUCE, from, to, count, type, op, comm, on);
}

int ncclAllGather(const void* from, void* to, size_t count, int type, void* comm, void* on) {
  return exchange(__func__, ALL_GATHER, from, to, count, type, ncclSum, comm, on);
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op, void* comm,
                      void* on) {
  return exchange(__func__, REDUCE_SCATTER, from, to, count, type, op, comm, on);
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, void* comm,
                  void* on) {
  return exchange(__func__, BROADCAST + root, from, to, count, type, ncclSum, comm, on);
}

int ncclCommAbort(void* handle) {
  may_block(__func__);
  std::lock_guard lock(one_at_a_time);
  auto self = static_cast<Communicator*>(handle);
  record("ncclCommAbort");
  for (auto& each : std::set(in_flight))
    if (each->communicator == self) in_flight.erase(each);
  self->end("aborted");
  return 0;
}

// It is collective: if a rank has aborted or died instead, it never returns.
int ncclCommDestroy(void* handle) {
  may_block(__func__);
  std::unique_lock lock(one_at_a_time);
  if (!fault.empty()) return FAULTED;
  auto self = static_cast<Communicator*>(handle);
  record("ncclCommDestroy");
  for (auto& each : in_flight) REQUIRE(each->communicator != handle, "an exchange is in flight");
  int round = self->send_to_all("");
  lock.unlock();
  while (self->receive(round, true).empty()) pause();
  self->end("destroyed");
  return 0;
}
