#pragma once

// The whole public API, and the parts of Asio that go with it.

#include <asio.hpp>
#include <asio/experimental/awaitable_operators.hpp>
#include <asio/experimental/parallel_group.hpp>

#include <convene/acceptor.hpp>
#include <convene/allocating.hpp>
#include <convene/backend.hpp>
#include <convene/barrier.hpp>
#include <convene/barrier_backend.hpp>
#include <convene/batch.hpp>
#include <convene/broadcast_value.hpp>
#include <convene/bundle.hpp>
#include <convene/channel.hpp>
#include <convene/communicator.hpp>
#include <convene/condition.hpp>
#include <convene/config.hpp>
#include <convene/connect.hpp>
#include <convene/device.hpp>
#include <convene/device_queue.hpp>
#include <convene/dlpack.hpp>
#include <convene/dtype.hpp>
#include <convene/duration.hpp>
#include <convene/error.hpp>
#include <convene/graph.hpp>
#include <convene/group_registry.hpp>
#include <convene/intake.hpp>
#include <convene/join_request.hpp>
#include <convene/keyed.hpp>
#include <convene/keyed_barrier.hpp>
#include <convene/manifest.hpp>
#include <convene/mutex.hpp>
#include <convene/object_store.hpp>
#include <convene/observer.hpp>
#include <convene/options.hpp>
#include <convene/pending.hpp>
#include <convene/plan.hpp>
#include <convene/queue_options.hpp>
#include <convene/reduce_barrier.hpp>
#include <convene/send_recv.hpp>
#include <convene/settings.hpp>
#include <convene/shape.hpp>
#include <convene/tensor.hpp>
#include <convene/tensor_view.hpp>
#include <convene/transfer.hpp>
