services_sources += files(
  'batch.cpp',
  'buffer_cursor.cpp',
  'dlpack.cpp',
  'dlpack_types.cpp',
  'kernels.cpp',
  'layout.cpp',
  'memory.cpp',
  'names.cpp',
  'overlap.cpp',
  'recycler.cpp',
  'strided_view.cpp',
  'tensor.cpp',
)
