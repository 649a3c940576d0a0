#include "cpu/gloo_transport.hpp"

#include <list>

#include "core/failure.hpp"

namespace convene::cpu {
namespace {

namespace transport = gloo::transport;

/// Unwinds a fiber whose operation has ended.
struct stopped : std::exception {};

[[noreturn]] void not_needed(std::string_view feature) {
  core::raise(errc::backend_failure, "Gloo used {}, which the mesh does not provide", feature);
}

/// Turns Gloo's sends and receives into the call's. Gloo's slots (tags) are ignored: a call's
/// messages match in order, and sequence numbers keep calls apart.
class mesh_buffer final : public transport::UnboundBuffer {
 public:
  mesh_buffer(gloo_session& session, void* data, std::size_t bytes, gloo_session::locator locate)
      : UnboundBuffer(data, bytes), session_(session), locate_(std::move(locate)) {}

  ~mesh_buffer() override {
    for (mesh::request& req : sends_) session_.operation().retire(req);
    for (mesh::request& req : receives_) session_.operation().retire(req);
  }

  void send(int peer, std::uint64_t /*slot*/, std::size_t offset, std::size_t bytes) override {
    session_.operation().send(sends_.emplace_back(), peer, region(peer, offset, bytes));
  }

  void recv(int peer, std::uint64_t /*slot*/, std::size_t offset, std::size_t bytes) override {
    session_.operation().receive(receives_.emplace_back(), peer, region(peer, offset, bytes));
  }

  void recv(std::vector<int> /*peers*/, std::uint64_t /*slot*/, std::size_t /*offset*/,
            std::size_t /*bytes*/) override {
    not_needed("a receive from any rank");
  }

  bool waitRecv(int* peer, std::chrono::milliseconds /*timeout*/) override {
    return wait_for_oldest(receives_, peer);
  }
  bool waitSend(int* peer, std::chrono::milliseconds /*timeout*/) override {
    return wait_for_oldest(sends_, peer);
  }
  void abortWaitRecv() override { not_needed("abortWaitRecv"); }
  void abortWaitSend() override { not_needed("abortWaitSend"); }

 private:
  std::span<std::byte> region(int peer, std::size_t offset, std::size_t bytes) const {
    return {locate_ ? const_cast<std::byte*>(locate_(peer)) : static_cast<std::byte*>(ptr) + offset,
            bytes == kUnspecifiedByteCount ? size - offset : bytes};
  }

  bool wait_for_oldest(std::list<mesh::request>& requests, int* peer) {
    if (requests.empty()) not_needed("a wait with nothing to wait for");
    session_.wait(requests.front());
    if (peer != nullptr) *peer = session_.operation().other_end(requests.front());
    requests.pop_front();
    return true;
  }

  gloo_session& session_;
  gloo_session::locator locate_;
  std::list<mesh::request> sends_;
  std::list<mesh::request> receives_;
};

/// Gloo's algorithms check that a pair exists, and then use only unbound buffers.
class placeholder_pair final : public transport::Pair {
 public:
  const transport::Address& address() const override { not_needed("a pair's address"); }
  void connect(const std::vector<char>& /*address*/) override {}
  void close() override {}
  void setSync(bool /*enable*/, bool /*busy*/) override {}
  bool isConnected() { return true; }  // NOLINT: pure virtual in later versions of Gloo only

  std::unique_ptr<transport::Buffer> createSendBuffer(int /*slot*/, void* /*data*/,
                                                      std::size_t /*size*/) override {
    not_needed("a bound buffer");
  }
  std::unique_ptr<transport::Buffer> createRecvBuffer(int /*slot*/, void* /*data*/,
                                                      std::size_t /*size*/) override {
    not_needed("a bound buffer");
  }
  void send(transport::UnboundBuffer* /*buffer*/, std::uint64_t /*tag*/, std::size_t /*offset*/,
            std::size_t /*bytes*/) override {
    not_needed("a pair's send");
  }
  void recv(transport::UnboundBuffer* /*buffer*/, std::uint64_t /*tag*/, std::size_t /*offset*/,
            std::size_t /*bytes*/) override {
    not_needed("a pair's receive");
  }
};

class mesh_transport final : public transport::Context {
 public:
  mesh_transport(int own_rank, int ranks, gloo_session* const& current)
      : Context(own_rank, ranks), current_(current) {}

  std::unique_ptr<transport::Pair>& getPair(int /*peer*/) override { return pair_; }
  std::unique_ptr<transport::Pair>& createPair(int /*peer*/) override { return pair_; }

  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void* data,
                                                                std::size_t bytes) override {
    return current_->buffer(data, bytes);
  }

 private:
  gloo_session* const& current_;
  std::unique_ptr<transport::Pair> pair_ = std::make_unique<placeholder_pair>();
};

class mesh_context final : public gloo::Context {
 public:
  mesh_context(int own_rank, int ranks, gloo_session* const& current) : Context(own_rank, ranks) {
    transportContext_ = std::make_shared<mesh_transport>(own_rank, ranks, current);
  }
};

}  // namespace

const std::shared_ptr<gloo::Context>& gloo_runtime::context_for(int rank, int size) {
  std::shared_ptr<gloo::Context>& context = contexts_[{rank, size}];
  if (!context) context = std::make_shared<mesh_context>(rank, size, current_);
  return context;
}

task run_on_fiber(call& c, gloo_runtime& runtime, void (*algorithm)(gloo_session&)) {
  gloo_session session(runtime, c, algorithm);
  while (session.resume()) co_await session.awaited();
}

gloo_session::gloo_session(gloo_runtime& runtime, call& c, void (*algorithm)(gloo_session&))
    : runtime_(runtime),
      call_(c),
      context_(runtime.context_for(c.rank, c.size)),
      fiber_(runtime.fibers.take()) {
  fiber_->assign([this, algorithm] { algorithm(*this); });
}

gloo_session::~gloo_session() {
  stopping_ = true;
  if (fiber_->active()) fiber_->resume();  // `park` throws, which unwinds Gloo's frames.
  runtime_.fibers.recycle(std::move(fiber_));
}

std::unique_ptr<transport::UnboundBuffer> gloo_session::buffer(const void* data, std::size_t size,
                                                               locator locate) {
  return std::make_unique<mesh_buffer>(*this, const_cast<void*>(data), size, std::move(locate));
}

bool gloo_session::resume() {
  runtime_.switch_to(*this);
  if (const std::exception_ptr thrown = fiber_->resume()) std::rethrow_exception(thrown);
  return fiber_->active();
}

void gloo_session::wait(const mesh::request& req) {
  if (!req.done() || call_.failed()) park(&req);
}

/// Gloo ignores what a wait returns, so only an exception can stop it.
void gloo_session::park(const mesh::request* awaited) {
  awaited_ = awaited;
  fiber_->park();
  if (stopping_) throw stopped();
}

}  // namespace convene::cpu
