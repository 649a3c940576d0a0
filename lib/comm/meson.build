engine_sources += files(
  'comm_state.cpp',
  'communicator.cpp',
  'composed_op.cpp',
  'engine.cpp',
  'engine_cancellation.cpp',
  'engine_communicators.cpp',
  'engine_composed.cpp',
  'engine_failure.cpp',
  'engine_gpu_setup.cpp',
  'engine_inspection.cpp',
  'engine_offload.cpp',
  'records.cpp',
  'split.cpp',
  'validate.cpp',
)

bootstrap_sources += files(
  'connect.cpp',
  'observing.cpp',
  'settings.cpp',
)
