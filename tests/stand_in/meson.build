# Stand-ins for libcudart and libnccl, under the real sonames. control.hpp says how to steer them.
stand_in_target = {
  'include_directories': [test_includes, public_includes],
  'dependencies': [cuda_headers, threads],
  # Tests inject error codes that are outside their enumerations, which the library declares as int.
  'cpp_args': [warnings, '-fno-sanitize=enum', cxx.get_supported_arguments('-fno-sanitize=function')],
  'override_options': ['optimization=1', 'unity=on'],
}

# Their detached threads must outlive a dlclose. Programs that were linked to the real libcudart
# ask for symbols whose version is its soname.
stand_in_cudart = shared_library(
  'cudart',
  'call.cpp',
  'cudart_devices.cpp',
  'cudart_graphs.cpp',
  'cudart_memory.cpp',
  'cudart_streams.cpp',
  'memory.cpp',
  'state.cpp',
  'streams.cpp',
  soversion: cuda_major,
  link_args: ['-Wl,-z,nodelete', '-Wl,--default-symver'],
  kwargs: stand_in_target,
)

stand_in_nccl = shared_library(
  'nccl',
  'communicator.cpp',
  'kernel.cpp',
  'launch.cpp',
  'nccl.cpp',
  'wires.cpp',
  soversion: '2',
  link_with: [stand_in_cudart, oracle],
  link_args: '-Wl,-z,nodelete',
  kwargs: stand_in_target,
)

stand_in_folder = meson.current_build_dir()
