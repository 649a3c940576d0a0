nccl_sources = files(
  'api.cpp',
  'backend.cpp',
  'bootstrap.cpp',
  'calls.cpp',
  'communicator.cpp',
  'launch_thread.cpp',
  'recovery.cpp',
  'task.cpp',
)
