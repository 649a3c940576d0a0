engine_sources += files(
  'operation_set.cpp',
  'poller.cpp',
  'progress_loop.cpp',
  'sleeper.cpp',
)
