public_includes = include_directories('../include')
private_includes = include_directories('.')

highway = dependency('libhwy', version: '>=1.0', include_type: 'system')
uring = dependency('liburing', version: '>=2.2', include_type: 'system')
crypto = dependency('libcrypto', version: '>=3', include_type: 'system')
dl = cxx.find_library('dl', required: false)
boost_context = dependency('boost', modules: ['context'], include_type: 'system')

# The reductions are bound by memory, so AVX-512 has little to add, and SSSE3 has SSE4 above it.
highway_args = ['-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3|HWY_AVX3_DL)']

library_args = warnings + highway_args + ['-fno-semantic-interposition']
if get_option('b_sanitize') == 'thread'
  # g++ warns that it cannot model fences; ours order memory between processes.
  library_args += cxx.get_supported_arguments('-Wno-tsan')
endif

libconvene = static_library(
  'convene',
  'backend/agreement.cpp',
  'backend/barrier_backend.cpp',
  'backend/barrier_part.cpp',
  'backend/dispatcher.cpp',
  'backend/faults.cpp',
  'backend/shared_order.cpp',
  'comm/communicator.cpp',
  'comm/connect.cpp',
  'comm/delegation.cpp',
  'comm/engine.cpp',
  'comm/gpu_setup.cpp',
  'comm/interruption.cpp',
  'comm/session.cpp',
  'comm/sessions.cpp',
  'comm/settings.cpp',
  'comm/split.cpp',
  'comm/validate.cpp',
  'core/codec.cpp',
  'core/environment.cpp',
  'core/error.cpp',
  'core/failure.cpp',
  'core/gate.cpp',
  'core/handshake.cpp',
  'core/lifelines.cpp',
  'core/net.cpp',
  'core/pending.cpp',
  'core/poller.cpp',
  'core/scope.cpp',
  'core/tcp_state.cpp',
  'core/threads.cpp',
  'cpu/algorithm.cpp',
  'cpu/direct_move.cpp',
  'cpu/direct_reduce.cpp',
  'cpu/fiber.cpp',
  'cpu/fold_step.cpp',
  'cpu/gloo_algorithms.cpp',
  'cpu/gloo_transport.cpp',
  'cpu/routes.cpp',
  'cpu/short_step.cpp',
  'cuda/gpu.cpp',
  'cuda/library.cpp',
  'cuda/runtime.cpp',
  'link/contact.cpp',
  'link/epoll_driver.cpp',
  'link/frame_reader.cpp',
  'link/local.cpp',
  'link/pairing.cpp',
  'link/segment.cpp',
  'link/shm.cpp',
  'link/shm_handshake.cpp',
  'link/tcp.cpp',
  'link/uring_driver.cpp',
  'mesh/ahead.cpp',
  'mesh/failed_ranges.cpp',
  'mesh/failure.cpp',
  'mesh/lanes.cpp',
  'mesh/limits.cpp',
  'mesh/matching.cpp',
  'mesh/node.cpp',
  'mesh/outbox.cpp',
  'mesh/roll_call.cpp',
  'mesh/shrinking.cpp',
  'mesh/signature.cpp',
  'mesh/ties.cpp',
  'nccl/api.cpp',
  'nccl/backend.cpp',
  'nccl/calls.cpp',
  'nccl/launcher.cpp',
  'nccl/recovery.cpp',
  'nccl/task.cpp',
  'nccl/team.cpp',
  'rendezvous/addresses.cpp',
  'rendezvous/conversation.cpp',
  'rendezvous/coordinator.cpp',
  'rendezvous/environment.cpp',
  'rendezvous/finder.cpp',
  'rendezvous/meeting.cpp',
  'rendezvous/messages.cpp',
  'rendezvous/store.cpp',
  'rendezvous/store_client.cpp',
  'rendezvous/store_protocol.cpp',
  'rendezvous/store_server.cpp',
  'sync/barriers.cpp',
  'sync/condition.cpp',
  'sync/monitor.cpp',
  'sync/rounds.cpp',
  'tensor/kernels.cpp',
  'tensor/memory.cpp',
  'tensor/names.cpp',
  'tensor/tensor.cpp',
  include_directories: [public_includes, private_includes],
  dependencies: [asio, threads, fmt, gloo, highway, uring, boost_context, crypto, dl],
  cpp_args: library_args,
  install: true,
)

convene_dep = declare_dependency(
  link_with: libconvene,
  include_directories: public_includes,
  dependencies: [asio, threads],
)
meson.override_dependency('convene', convene_dep)

install_subdir('../include/convene', install_dir: get_option('includedir'))

# A program must be compiled with the same Asio as the library, so it gets ours.
asio_headers = asio.get_variable(pkgconfig: 'includedir', internal: 'includedir')
system_asio = asio_headers in ['/usr/include', '/usr/local/include']
pkgconfig_cflags = ['-std=c++20']
if get_option('install_asio').enabled() or (get_option('install_asio').auto() and not system_asio)
  asio_copy = get_option('includedir') / 'convene-asio'
  if asio.type_name() == 'internal'
    # Meson lets us take a subproject's folder, but not a single file of it.
    install_subdir(asio_headers, install_dir: asio_copy, strip_directory: true)
  else
    install_data(asio_headers / 'asio.hpp', install_dir: asio_copy)
    install_subdir(asio_headers / 'asio', install_dir: asio_copy)
  endif
  pkgconfig_cflags += '-isystem${includedir}/convene-asio'
elif not system_asio
  pkgconfig_cflags += '-isystem' + asio_headers
endif

# Spelled out, because Meson would otherwise make the file require the build's own Asio package.
import('pkgconfig').generate(
  name: 'convene',
  description: 'Collectives and tensor transfers that a C++20 server can co_await',
  version: meson.project_version(),
  libraries: [
    '-L${libdir}',
    '-lconvene',
    gloo.partial_dependency(link_args: true),
    boost_context.partial_dependency(link_args: true),
    threads,
    dl,
  ],
  requires: ['fmt', 'libhwy', 'liburing', 'libcrypto'],
  extra_cflags: pkgconfig_cflags,
)
