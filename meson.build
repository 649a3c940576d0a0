project(
  'convene',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: ['warning_level=2'] + (
    meson.is_subproject() ? ['werror=false'] : [
      'cpp_std=c++20',
      'buildtype=release',
      'optimization=2',
      'unity_size=32',
      'tools=true',
      'examples=true',
      'tests=true',
    ]
  ),
)

cxx = meson.get_compiler('cpp')

# A subproject has its parent's cpp_std. With two dashes, Meson does not advise setting that.
standard = get_option('cpp_std').contains('++2') ? [] : ['--std=c++20']
add_project_arguments(standard, language: 'cpp')

warnings = cxx.get_supported_arguments('-Wpedantic', '-Wshadow', '-Wconversion', '-Wsign-conversion')
if cxx.get_id() == 'gcc'
  warnings += '-Wno-mismatched-new-delete'  # A false alarm about Asio's coroutine frames.
  warnings += '-Wno-subobject-linkage'  # It takes the sources of a unity build for headers.
  # These save about a tenth of the time to compile: g++ collects no garbage until it holds 1 GiB,
  # and makes no functions of `std::move` and its like where it does not optimise.
  quicker = cxx.get_supported_arguments('--param=ggc-min-heapsize=1048576', '-ffold-simple-inlines')
  add_project_arguments(quicker, language: 'cpp')
endif

# With a sanitizer, optimising triples the time to compile, which code that does little never repays.
sanitized = get_option('b_sanitize') != 'none'
light_work = sanitized ? ['optimization=0'] : []

asio = dependency('asio', version: '>=1.34', include_type: 'system')
threads = dependency('threads')
fmt = dependency('fmt', version: '>=9', include_type: 'system')
gloo = dependency('Gloo', method: 'cmake', modules: ['gloo'], include_type: 'system')
python = find_program('python3')
fs = import('fs')
library_folders = ['lib64', 'lib', 'lib' / host_machine.cpu_family() + '-linux-gnu']

# The library loads CUDA and NCCL at run time. Only the GPU programs and tests need them to build.
cuda_prefixes = {}
cuda_includes = []
foreach prefix : get_option('cuda')
  foreach part, header : {'cudart': 'cuda_runtime_api.h', 'nccl': 'nccl.h'}
    if part not in cuda_prefixes and fs.is_file(prefix / 'include' / header)
      cuda_prefixes += {part: prefix}
      # Meson's include_directories would refuse wheels that are inside the checkout.
      cuda_includes += '-isystem' + prefix / 'include'
    endif
  endforeach
endforeach
has_cuda = cuda_prefixes.keys().length() == 2 and cxx.compiles(
  '#include <nccl.h>\nstatic_assert(CUDART_VERSION >= 12000 && NCCL_VERSION_CODE >= 22700);',
  args: cuda_includes,
  name: 'CUDA 12 and NCCL 2.27, or later',
)
cuda_headers = declare_dependency(compile_args: has_cuda ? cuda_includes : [])
cuda_major = ''
cuda_files = {}
if has_cuda
  cudart_version = cxx.get_define('CUDART_VERSION', prefix: '#include <cuda_runtime_api.h>', args: cuda_includes)
  cuda_major = (cudart_version.to_int() / 1000).to_string()
  # By their sonames, since wheels have no unversioned links.
  foreach part, soname : {'cudart': 'libcudart.so.' + cuda_major, 'nccl': 'libnccl.so.2'}
    foreach folder : library_folders
      if part not in cuda_files and fs.is_file(cuda_prefixes[part] / folder / soname)
        cuda_files += {part: cuda_prefixes[part] / folder / soname}
      endif
    endforeach
  endforeach
endif
cudart_path = cuda_files.get('cudart', '')
nccl_path = cuda_files.get('nccl', '')
has_cuda_libraries = cudart_path != '' and nccl_path != ''
cuda_link_args = ['-Wl,--enable-new-dtags']  # A RUNPATH, which LD_LIBRARY_PATH overrides.
foreach part, file : cuda_files
  cuda_link_args += [file, '-Wl,-rpath,' + fs.parent(file)]
endforeach
cuda_libraries = declare_dependency(dependencies: cuda_headers, link_args: cuda_link_args)

asio_for_targets = asio
if get_option('precompile')
  subdir('tools/precompiled')
endif

subdir('lib')
subdir('packaging')

if get_option('tools')
  subdir('tools')
  meson.override_find_program('convene-run', convene_run)
  alias_target('installed', libconvene, libconvene_shared, convene_run, convene_bench)  # For tools/dev.
endif
if get_option('examples')
  subdir('examples')
endif
if get_option('tests')
  subdir('tests')
  alias_target('gpu_programs', convene_run, contract, gpu_bench, gpu_examples)  # For tools/pack.py.
endif
