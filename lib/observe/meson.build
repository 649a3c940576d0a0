services_sources += files(
  'format.cpp',
  'reporter.cpp',
  'trace.cpp',
  'trace_file.cpp',
)
