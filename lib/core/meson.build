engine_sources += files(
  'asio_guard.cpp',
  'codec.cpp',
  'error.cpp',
  'failure.cpp',
  'fork.cpp',
  'keepalives.cpp',
  'log.cpp',
  'pending.cpp',
  'process_info.cpp',
  'spin_policy.cpp',
  'tcp_state.cpp',
  'text.cpp',
  'threads.cpp',
  'tls.cpp',
)

bootstrap_sources += files(
  'acceptor.cpp',
  'environment.cpp',
  'handshake.cpp',
  'hmac.cpp',
  'net.cpp',
  'scope.cpp',
  'secure_stream.cpp',
)
