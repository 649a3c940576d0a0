library_sources += files(
  'agreement.cpp',
  'barrier_backend.cpp',
  'barrier_part.cpp',
  'dispatcher.cpp',
  'faults.cpp',
  'shared_order.cpp',
)
