examples = []
foreach name : ['buckets', 'custom_backend', 'hello', 'mlp', 'paged_cache', 'poll_loop', 'replicas', 'requests', 'train']
  # The others compute next to nothing, and take twice as long to compile if optimised.
  level = name in ['buckets', 'mlp', 'train'] ? light_work : ['optimization=0']
  examples += executable(name, name + '.cpp', dependencies: convene_dep, cpp_args: warnings, override_options: level)
endforeach

subdir('server')

gpu_examples = []
if not has_cuda
  subdir_done()
endif

# The tests link these with kernels that run on the CPU.
gpu_example_mains = {}
foreach name : ['decode', 'overlap']
  gpu_example_mains += {name: static_library(name + '_main', name + '.cpp', dependencies: [convene_dep, cuda_headers], cpp_args: warnings, override_options: light_work)}
endforeach

nvcc = find_program(cuda_prefixes['cudart'] / 'bin/nvcc', required: false)
if not nvcc.found() or not has_cuda_libraries or cxx.get_id() != 'gcc' or sanitized
  subdir_done()
endif

# PTX only: the driver compiles it for whichever GPU there is.
nvcc_command = [nvcc, '-ccbin', cxx.cmd_array()[-1], '-std=c++20', '-arch=compute_75']
if run_command(nvcc_command, '-E', '-x', 'cu', '/dev/null', check: false).returncode() != 0
  warning('Leaving out the GPU examples, since nvcc does not work with this compiler')
  subdir_done()
endif

gpu_kernels = custom_target(
  input: 'gpu_kernels.cu',
  output: 'gpu_kernels.o',
  depend_files: 'gpu_kernels.hpp',
  command: nvcc_command + (get_option('werror') ? ['-Werror', 'all-warnings'] : []) + [
    '-O2', '-Xcompiler', '-fPIC', '-c', '@INPUT@', '-o', '@OUTPUT@',
  ],
)
foreach name, main : gpu_example_mains
  gpu_examples += executable(name, gpu_kernels, link_whole: main, dependencies: [convene_dep, cuda_libraries])
endforeach
