project('asio', 'cpp', version: '1.36.0', license: 'BSL-1.0')

asio_dep = declare_dependency(
  include_directories: include_directories('asio/include', is_system: true),
  dependencies: dependency('threads'),
  variables: {'includedir': meson.current_source_dir() / 'asio/include'},
)
