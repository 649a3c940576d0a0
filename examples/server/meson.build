examples += executable(
  'server',
  'engine.cpp',
  'http.cpp',
  'listener.cpp',
  'main.cpp',
  'model.cpp',
  'options.cpp',
  'routes.cpp',
  dependencies: [
    convene_dep,
    dependency('boost', include_type: 'system'),  # Beast, which is headers only.
    dependency('CLI11', include_type: 'system'),
    dependency('nlohmann_json', include_type: 'system'),
  ],
  cpp_args: warnings,
  override_options: light_work + ['unity=on'],  # So that Asio is compiled once.
)
