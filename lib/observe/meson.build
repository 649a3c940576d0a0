services_sources += files(
  'format.cpp',
  'monitor.cpp',
  'trace.cpp',
  'trace_file.cpp',
)
