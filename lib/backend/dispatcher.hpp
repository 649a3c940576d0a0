#pragma once

#include <functional>
#include <memory>
#include <string>

#include <convene/backend.hpp>

#include "backend/agreement.hpp"
#include "backend/device_backend.hpp"

namespace convene::backends {

struct tray;

/// A group that a backend has opened, until this goes.
class attachment {
 public:
  /// Throws `exception`.
  attachment(std::shared_ptr<backend> to, std::uint64_t id, const mesh::group& ranks);
  attachment(const attachment&) = delete;
  attachment& operator=(const attachment&) = delete;
  ~attachment() { backend_->close(group); }

  const backend::group group;

 private:
  std::shared_ptr<backend> backend_;
};

/// An operation on its way to the backend, or in it.
struct assignment : agreement::entry, core::hook<backend> {
  assignment(mesh::exchange& x, const detail::request& arguments, core::pool& memory,
             const attachment& in, std::uint64_t communicator_id)
      : entry(x, arguments, memory), group(in.group), communicator(communicator_id) {}
  ~assignment();

  const backend::group& group;
  const std::uint64_t communicator;
  std::shared_ptr<const preparation> prepared;  ///< For a `device_backend`.
  std::shared_ptr<detail::handover> handed;     ///< Once it has been started.
};

/// Takes one rank's operations through the agreement and the backend. Like the node, it reports by
/// making an exchange ready, and is not thread-safe.
class dispatcher {
 public:
  /// `waker` ends a sleep, from any thread.
  dispatcher(std::shared_ptr<backend> mover, mesh::node& node, std::uint64_t world,
             std::function<void()> waker);
  dispatcher(const dispatcher&) = delete;
  dispatcher& operator=(const dispatcher&) = delete;
  ~dispatcher();

  std::unique_ptr<attachment> attach(std::uint64_t id, const mesh::group& ranks) const {
    return std::make_unique<attachment>(backend_, id, ranks);
  }

  /// Why the backend cannot do it, if it cannot.
  error check(const detail::request& args, const mesh::signature& sig, int rank) const;

  void begin(assignment& a) { agreement_.begin(a); }
  void advance(assignment& a) { agreement_.advance(a); }

  /// Each returns whether it did anything.
  bool start_agreed();
  bool collect_finished();
  bool poll_device() { return device_ != nullptr && device_->poll(); }

  core::time_point next_poll() const {
    return device_ != nullptr ? device_->next_poll() : core::never;
  }

  /// For one whose exchange has ended. Returns whether the backend has let go of its buffers. If
  /// not, and it does not `wait` for that, the exchange will be ready again then.
  bool recall(assignment& a, bool wait);

  /// As `device_backend::reclaim`, at any stage.
  hold reclaim(assignment& a);

  bool prepare_to_sleep();
  void wake();

 private:
  void start(assignment& a);
  void cancel(assignment& a);
  void conclude(assignment& a, const error& outcome);
  error blame(const assignment& a, const error& outcome) const;

  const std::shared_ptr<backend> backend_;
  device_backend* const device_;  // The same, if it is one.
  const std::string name_;
  mesh::node& node_;
  agreement agreement_;
  core::list<assignment, backend> started_;  // In that order, until they are cancelled or gone.
  const std::shared_ptr<tray> tray_;
  std::vector<std::shared_ptr<detail::handover>> collected_;
};

}  // namespace convene::backends
