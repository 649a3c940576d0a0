engine_sources += files(
  'communicator.cpp',
  'engine.cpp',
  'engine_delegation.cpp',
  'engine_errands.cpp',
  'engine_failure.cpp',
  'engine_gpu_setup.cpp',
  'engine_inspection.cpp',
  'engine_interruption.cpp',
  'engine_sessions.cpp',
  'errand.cpp',
  'records.cpp',
  'session.cpp',
  'split.cpp',
  'validate.cpp',
)

bootstrap_sources += files(
  'connect.cpp',
  'observing.cpp',
  'settings.cpp',
)
