# Nothing that is timed runs this code, whose libraries are slow to optimise.
plan_and_report = static_library(
  'plan_and_report',
  'plan.cpp',
  'report.cpp',
  dependencies: [convene_dep, cli11, json, fmt],
  cpp_args: warnings,
  override_options: ['optimization=0'],
)

harness = static_library(
  'harness',
  'harness.cpp',
  'workload.cpp',
  link_with: plan_and_report,
  dependencies: [convene_dep, cli11, json, fmt],
  cpp_args: warnings,
  override_options: light_work,
)

convene_bench = executable(
  'convene-bench',
  'comparison.cpp',
  'convene.cpp',
  'failures.cpp',
  'graphs.cpp',
  'growth.cpp',
  'joining.cpp',
  'latency.cpp',
  'overlap.cpp',
  'pair.cpp',
  'resharding.cpp',
  'responsiveness.cpp',
  'stalls.cpp',
  'sync.cpp',
  'transfers.cpp',
  'views.cpp',
  link_with: harness,
  dependencies: [convene_dep, fmt],
  cpp_args: warnings,
  override_options: light_work + ['unity=on'],
  install: true,
  install_rpath: programs_rpath,
)

gpu_bench = []
if has_cuda_libraries
  gpu_bench = executable(
    'convene-gpu-bench',
    'gpu.cpp',
    include_directories: private_includes,
    dependencies: [convene_dep, cuda_libraries, cli11, fmt],
    cpp_args: warnings,
    override_options: light_work,
    build_by_default: get_option('tests'),  # It is not installed.
  )
endif

# The same harness around other libraries, for compare.py: `meson compile peers`.
peers = []
foreach name, peer : {
  'gloo': ['gloo.cpp', gloo],
  'openmpi': ['mpi.cpp', dependency('ompi-c', required: false, include_type: 'system')],
  'openmpi5': ['mpi.cpp', dependency('openmpi5', required: false, include_type: 'system')],
  'impi': ['mpi.cpp', dependency('impi', required: false, include_type: 'system')],
  'mpich': ['mpi.cpp', dependency('mpich', required: false, include_type: 'system')],
}
  if peer[1].found()
    peers += executable(
      name + '-bench',
      peer[0],
      link_with: harness,
      dependencies: [convene_dep, peer[1]],
      cpp_args: warnings + ['-O3'],  # So that Gloo's reduction, a template, is vectorised.
      # An RPATH, so that Gloo too takes the libibverbs that an MPI has brought and depends on.
      link_args: '-Wl,--disable-new-dtags',
      build_by_default: false,
    )
  endif
endforeach
alias_target('peers', peers)
