# What an installation has besides its binaries: the headers, and descriptions for other builds.

version_header = fs.read('../include/convene/version.hpp')
foreach macro, value : {
  'MAJOR': version_parts[0],
  'MINOR': version_parts[1],
  'PATCH': version_parts[2],
  'STRING': '"' + meson.project_version() + '"',
}
  definition = f'#define CONVENE_VERSION_@macro@ @value@'
  assert(version_header.contains(definition + '\n'), 'include/convene/version.hpp must have ' + definition)
endforeach

install_subdir('../include/convene', install_dir: get_option('includedir'))

# A program must be compiled with the same Asio as the library, so it gets ours, and our macros.
asio_macros = []
foreach argument : get_option('cpp_args')
  if argument.startswith('-DASIO_')
    asio_macros += argument
  endif
endforeach

asio_headers = asio.get_variable(pkgconfig: 'includedir', internal: 'includedir')
system_asio = asio_headers in ['/usr/include', '/usr/local/include']
asio_folder = system_asio ? '' : asio_headers  # Relative to the prefix, unless it is absolute.
if get_option('install_asio').enabled() or (get_option('install_asio').auto() and not system_asio)
  asio_folder = get_option('includedir') / 'convene-asio'
  if asio.type_name() == 'internal'
    # Meson lets us take a subproject's folder, but not a single file of it.
    install_subdir(asio_headers, install_dir: asio_folder, strip_directory: true)
  else
    install_data(asio_headers / 'asio.hpp', install_dir: asio_folder)
    install_subdir(asio_headers / 'asio', install_dir: asio_folder)
  endif
endif

# Spelled out, because Meson would otherwise make the files require the build's own Asio package.
pkgconfig = import('pkgconfig')
description = 'Collectives and tensor transfers that a C++20 server can co_await'
cflags = ['-std=c++20'] + asio_macros + (asio_folder == '' ? [] : ['-isystem' + '${prefix}' / asio_folder])
packages_below = ['fmt', 'libhwy', 'liburing', 'libssl', 'libcrypto']
libraries_below = ['-lglpN', boost_context.partial_dependency(link_args: true), dl]
# Even /usr/local gets one, since the loader sees nothing new there until ldconfig has run.
rpath = get_option('prefix') in ['/', '/usr'] ? [] : ['-Wl,-rpath,${libdir}']
pkgconfig.generate(
  name: 'convene',
  description: description,
  libraries: ['-L${libdir}', rpath, '-lconvene', threads],
  extra_cflags: cflags,
)
# With both libraries in one folder, -lconvene means the shared one even after pkg-config --static.
pkgconfig.generate(
  name: 'convene-static',
  description: description + ', linked statically',
  libraries: ['-L${libdir}', rpath, '-l:libconvene.a', libraries_below, threads],
  requires: packages_below,
  extra_cflags: cflags,
)

cmake = import('cmake')
cmake_prefix = '${PACKAGE_PREFIX_DIR}'
cmake.configure_package_config_file(
  name: 'convene',
  input: 'conveneConfig.cmake.in',
  configuration: configuration_data({
    'INCLUDES': cmake_prefix / get_option('includedir') + (asio_folder == '' ? '' : ';' + cmake_prefix / asio_folder),
    'ASIO_MACROS': ';'.join(asio_macros),
    'SHARED': cmake_prefix / get_option('libdir') / fs.name(libconvene_shared.full_path()),
    'SONAME': 'libconvene.so.' + soversion,
    'GLOO': cmake_prefix / get_option('libdir') / fs.name(private_gloo_file.full_path()),
    'STATIC': cmake_prefix / get_option('libdir') / 'libconvene.a',
  }),
)
cmake.write_basic_package_version_file(
  name: 'convene',
  version: meson.project_version(),
  compatibility: 'AnyNewerVersion',
)
