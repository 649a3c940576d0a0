examples = []
foreach name : ['buckets', 'custom_backend', 'hello', 'mlp', 'poll_loop', 'replicas', 'requests', 'train']
  # The others compute next to nothing, and take twice as long to compile if optimised.
  level = name in ['buckets', 'mlp', 'train'] ? light_work : ['optimization=0']
  examples += executable(name, name + '.cpp', dependencies: convene_dep, cpp_args: warnings, override_options: level)
endforeach

subdir('server')

overlap = []
if not has_cuda
  subdir_done()
endif

# The tests link this with kernels that run on the CPU.
overlap_main = static_library('overlap_main', 'overlap.cpp', dependencies: [convene_dep, cuda_headers], cpp_args: warnings, override_options: light_work)

nvcc = find_program(cuda_prefixes['cudart'] / 'bin/nvcc', required: false)
if not nvcc.found() or not has_cuda_libraries or cxx.get_id() != 'gcc' or sanitized
  subdir_done()
endif

# PTX only: the driver compiles it for whichever GPU there is.
nvcc_command = [nvcc, '-ccbin', cxx.cmd_array()[-1], '-std=c++20', '-arch=compute_75']
if run_command(nvcc_command, '-E', '-x', 'cu', '/dev/null', check: false).returncode() != 0
  warning('Leaving out the example "overlap", since nvcc does not work with this compiler')
  subdir_done()
endif

overlap_kernel = custom_target(
  input: 'overlap_kernel.cu',
  output: 'overlap_kernel.o',
  depend_files: 'overlap_kernel.hpp',
  command: nvcc_command + (get_option('werror') ? ['-Werror', 'all-warnings'] : []) + [
    '-O2', '-Xcompiler', '-fPIC', '-c', '@INPUT@', '-o', '@OUTPUT@',
  ],
)
overlap = executable('overlap', overlap_kernel, link_whole: overlap_main, dependencies: [convene_dep, cuda_libraries])
