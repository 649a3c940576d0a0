services_sources += files(
  'gpu.cpp',
  'library.cpp',
  'runtime.cpp',
)
