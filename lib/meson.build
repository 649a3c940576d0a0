public_includes = include_directories('../include')
private_includes = include_directories('.')

highway = dependency('libhwy', version: '>=1.0', include_type: 'system')
uring = dependency('liburing', version: '>=2.2', include_type: 'system')
crypto = dependency('libcrypto', version: '>=3', include_type: 'system')
ssl = dependency('libssl', version: '>=3', include_type: 'system')
dl = cxx.find_library('dl', required: false)
boost_context = dependency('boost', modules: ['context'], include_type: 'system')

# DLPack has no pkg-config file of its own, and its CMake package says 0.6 even in 1.3.
if cxx.has_header_symbol('dlpack/dlpack.h', 'kDLFloat8_e4m3fn')
  dlpack = declare_dependency()
else
  dlpack = dependency('dlpack', version: '>=1.1', method: 'pkg-config', include_type: 'system')
endif

# The library uses a copy of Gloo in a namespace of its own, so that it can live beside PyTorch's.
gloo_prefix = fs.parent(gloo.get_variable(cmake: 'GLOO_INCLUDE_DIRS'))
gloo_file = ''
foreach file : ['libgloo.a', 'libgloo.so']
  foreach folder : library_folders
    gloo_file = fs.is_file(gloo_prefix / folder / file) ? gloo_prefix / folder / file : gloo_file
  endforeach
endforeach
assert(gloo_file != '', 'Gloo\'s library is not in ' + gloo_prefix)
private_gloo_file = custom_target(
  'convene_gloo',
  input: gloo_file,
  output: fs.name(gloo_file).replace('gloo', 'glpN'),
  command: [python, files('../tools/private_gloo.py'), '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: get_option('libdir'),
)
private_gloo = declare_dependency(
  dependencies: gloo.partial_dependency(compile_args: true, includes: true),
  link_with: private_gloo_file,
)

# Where an installed program finds that copy.
programs_rpath = '$ORIGIN'
foreach part : get_option('bindir').split('/')
  programs_rpath = programs_rpath / '..'
endforeach
programs_rpath = programs_rpath / get_option('libdir')

# SSSE3 has SSE4 above it. AVX-512 is used only from Ice Lake and Zen 4 on, which is AVX3_DL, since
# it slows the clock of earlier processors.
highway_args = ['-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3)', '-DHWY_WANT_AVX3_DL']

library_args = warnings + highway_args + ['-fno-semantic-interposition']
# Unless functions start on cache lines, where the linker happens to put them changes the time of a
# small operation by a tenth.
library_args += '-falign-functions=64'
if get_option('b_sanitize') == 'thread'
  # g++ warns that it cannot model fences; ours order memory between processes.
  library_args += cxx.get_supported_arguments('-Wno-tsan')
endif

library_target = {
  'include_directories': [public_includes, private_includes],
  'dependencies': [asio_for_targets, threads, fmt, private_gloo, highway, uring, boost_context, ssl, crypto, dl, dlpack],
  'cpp_args': library_args,
  'pic': true,
}

engine_sources = []
traffic_sources = []
bootstrap_sources = []
services_sources = []
foreach layer : ['async', 'backend', 'bootstrap', 'comm', 'core', 'cpu', 'cuda', 'elastic', 'graph', 'link', 'mesh', 'nccl', 'net', 'observe', 'queue', 'sync', 'tensor', 'transfer']
  subdir(layer)
endforeach

# Asio takes longer to compile than most files that include it, so each of these lists is compiled
# as one unity unit. They are cut by hand, because a cut decides what can be inlined.
library_objects = []
foreach name, sources : {
  # An operation's path, from the call to the wire.
  'engine': engine_sources,
  'traffic': traffic_sources + mesh_sources,
  # What `connect` needs, which is most of the library's Asio coroutines.
  'bootstrap': bootstrap_sources,
  'services': services_sources,
  # The transfer layer is four small units, so that an edit there is tested within seconds.
  'channels': channels_sources,
  'offers': offers_sources,
  'collectives': collectives_sources,
  'reshard': reshard_sources,
  'elastic': elastic_sources,
  'graph': graph_sources,
  'nccl': nccl_sources,
  'queue': queue_sources,
}
  compiled = static_library('convene_' + name, sources, override_options: ['unity=on', 'unity_size=100'], kwargs: library_target)
  library_objects += compiled.extract_all_objects(recursive: false)
endforeach

libconvene = static_library('convene', objects: library_objects, install: true, kwargs: library_target)

# Before 1.0, each minor version has an ABI of its own.
version_parts = meson.project_version().split('.')
stable = version_parts[0] != '0'
soversion = stable ? version_parts[0] : '0.' + version_parts[1]
exports = meson.project_source_root() / 'packaging/exports.map'
libconvene_shared = shared_library(
  'convene',
  link_whole: libconvene,
  link_args: '-Wl,--version-script=' + exports,
  link_depends: exports,
  version: meson.project_version(),
  soversion: soversion,
  install: true,
  install_rpath: '$ORIGIN',
)

for_programs = {'include_directories': public_includes, 'dependencies': [asio_for_targets, threads], 'compile_args': standard}

# Our own programs use names that the shared library does not export.
convene_dep = declare_dependency(link_with: libconvene, kwargs: for_programs)

meson.override_dependency(
  'convene',
  get_option('default_library') == 'static' ? convene_dep : declare_dependency(link_with: libconvene_shared, kwargs: for_programs),
)
