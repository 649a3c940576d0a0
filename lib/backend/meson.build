engine_sources += files(
  'agreement.cpp',
  'dispatcher.cpp',
  'faults.cpp',
  'shared_order.cpp',
)

services_sources += files(
  'barrier_backend.cpp',
  'barrier_op.cpp',
)
