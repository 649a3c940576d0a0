nccl_sources = files(
  'api.cpp',
  'backend.cpp',
  'calls.cpp',
  'launcher.cpp',
  'recovery.cpp',
  'task.cpp',
  'team.cpp',
)
