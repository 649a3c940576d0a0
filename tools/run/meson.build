convene_run = executable(
  'convene-run',
  'main.cpp',
  'options.cpp',
  'process.cpp',
  'supervisor.cpp',
  'tagger.cpp',
  include_directories: private_includes,
  dependencies: [convene_dep, cli11, fmt],
  cpp_args: warnings + ['-DCONVENE_VERSION="@0@"'.format(meson.project_version())],
  install: true,
)
