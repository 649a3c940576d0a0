engine_sources += files(
  'asio_guard.cpp',
  'codec.cpp',
  'error.cpp',
  'failure.cpp',
  'fork.cpp',
  'log.cpp',
  'pending.cpp',
  'process_info.cpp',
  'spin_policy.cpp',
  'text.cpp',
  'threads.cpp',
)

bootstrap_sources += files(
  'environment.cpp',
  'scope.cpp',
  'strand.cpp',
)
