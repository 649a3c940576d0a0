services_sources += files(
  'dlpack.cpp',
  'kernels.cpp',
  'memory.cpp',
  'names.cpp',
  'recycler.cpp',
  'tensor.cpp',
)
