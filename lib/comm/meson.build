engine_sources += files(
  'backend_op.cpp',
  'backend_setup.cpp',
  'call_registry.cpp',
  'closing_groups.cpp',
  'collective_op.cpp',
  'comm_handle.cpp',
  'comm_op.cpp',
  'comm_state.cpp',
  'comm_tree.cpp',
  'communicator.cpp',
  'composed_op.cpp',
  'data_op.cpp',
  'device_group.cpp',
  'engine.cpp',
  'fast_slot.cpp',
  'linger.cpp',
  'offloader.cpp',
  'op_start.cpp',
  'op_stream.cpp',
  'split_op.cpp',
  'staging.cpp',
  'start.cpp',
  'validate.cpp',
)

bootstrap_sources += files(
  'connect.cpp',
  'observing.cpp',
  'settings.cpp',
  'world.cpp',
)

services_sources += files(
  'call_log.cpp',
  'compare_calls.cpp',
)
