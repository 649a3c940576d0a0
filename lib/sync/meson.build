services_sources += files(
  'barriers.cpp',
  'condition.cpp',
  'monitor.cpp',
  'rounds.cpp',
  'waiter.cpp',
)
