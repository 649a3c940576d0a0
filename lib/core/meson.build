engine_sources += files(
  'asio_guard.cpp',
  'codec.cpp',
  'error.cpp',
  'failure.cpp',
  'fork.cpp',
  'lifelines.cpp',
  'lineage.cpp',
  'log.cpp',
  'pending.cpp',
  'poller.cpp',
  'spin_policy.cpp',
  'tcp_state.cpp',
  'text.cpp',
  'threads.cpp',
  'tls.cpp',
)

bootstrap_sources += files(
  'environment.cpp',
  'gate.cpp',
  'handshake.cpp',
  'hmac.cpp',
  'net.cpp',
  'scope.cpp',
  'secure_stream.cpp',
)
