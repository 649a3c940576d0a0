# Meson's own `cpp_pch` precompiles a header again for each target, which gains nothing when a target
# is one unity unit. This one is made once, and every target that uses Asio reads it.
assert(cxx.get_id() == 'clang', 'The option "precompile" needs clang')

precompiled_args = ['-std=c++20', '-pthread', '-D_FILE_OFFSET_BITS=64'] + get_option('cpp_args')
if sanitized
  precompiled_args += '-fsanitize=' + get_option('b_sanitize')
endif
foreach library : [asio, fmt]
  folder = library.get_variable(pkgconfig: 'includedir', internal: 'includedir')
  # The C++ library's `#include_next` fails if /usr/include is moved ahead of it.
  precompiled_args += folder == '/usr/include' ? [] : ['-isystem' + folder]
endforeach

precompiled_header = custom_target(
  input: 'precompiled.hpp',
  output: 'precompiled.pch',
  depfile: 'precompiled.d',
  command: cxx.cmd_array() + precompiled_args + [
    '-fpch-instantiate-templates', '-MD', '-MF', '@DEPFILE@', '-xc++-header', '@INPUT@', '-o', '@OUTPUT@',
  ],
)

# Clang would refuse it to a target that differs in its optimisation or in -fPIC, though neither
# changes what these headers declare. Ninja keeps it up to date, through the depfile.
asio_for_targets = declare_dependency(
  dependencies: asio,
  sources: precompiled_header,
  compile_args: ['-include-pch', precompiled_header.full_path(), '-Xclang=-fno-validate-pch'],
)
