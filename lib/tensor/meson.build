services_sources += files(
  'batch.cpp',
  'dlpack.cpp',
  'kernels.cpp',
  'memory.cpp',
  'names.cpp',
  'recycler.cpp',
  'tensor.cpp',
)
