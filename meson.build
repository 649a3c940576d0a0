project(
  'convene',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'optimization=2', 'warning_level=2', 'unity_size=16'],
)

cxx = meson.get_compiler('cpp')
warnings = cxx.get_supported_arguments('-Wpedantic', '-Wshadow', '-Wconversion', '-Wsign-conversion')
if cxx.get_id() == 'gcc'
  warnings += '-Wno-mismatched-new-delete'  # A false alarm about Asio's coroutine frames.
endif

asio = dependency('asio', version: '>=1.34', include_type: 'system')
threads = dependency('threads')
fmt = dependency('fmt', version: '>=9', include_type: 'system')
gloo = dependency('Gloo', method: 'cmake', modules: ['gloo'], include_type: 'system')

subdir('lib')

if get_option('tools')
  subdir('tools')
endif
if get_option('examples')
  subdir('examples')
endif
if get_option('tests')
  subdir('tests')
endif
