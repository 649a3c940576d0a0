#pragma once

// The whole public API, and the parts of Asio that go with it.

#include <asio.hpp>
#include <asio/experimental/awaitable_operators.hpp>
#include <asio/experimental/parallel_group.hpp>

#include <convene/backend.hpp>
#include <convene/barrier.hpp>
#include <convene/barrier_backend.hpp>
#include <convene/communicator.hpp>
#include <convene/condition.hpp>
#include <convene/config.hpp>
#include <convene/connect.hpp>
#include <convene/device.hpp>
#include <convene/dtype.hpp>
#include <convene/error.hpp>
#include <convene/keyed_barrier.hpp>
#include <convene/mutex.hpp>
#include <convene/options.hpp>
#include <convene/pending.hpp>
#include <convene/reduce_barrier.hpp>
#include <convene/settings.hpp>
#include <convene/shape.hpp>
#include <convene/tensor.hpp>
#include <convene/tensor_view.hpp>
