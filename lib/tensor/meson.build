services_sources += files(
  'batch.cpp',
  'dlpack.cpp',
  'dlpack_types.cpp',
  'kernels.cpp',
  'memory.cpp',
  'names.cpp',
  'recycler.cpp',
  'tensor.cpp',
)
