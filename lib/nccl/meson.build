nccl_sources = files(
  'api.cpp',
  'backend.cpp',
  'bootstrap.cpp',
  'calls.cpp',
  'communicator.cpp',
  'device_staging.cpp',
  'group_communicators.cpp',
  'launch_thread.cpp',
  'task.cpp',
  'task_queue.cpp',
  'turn.cpp',
  'warm_up.cpp',
)
