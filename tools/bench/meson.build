harness = static_library(
  'harness',
  'harness.cpp',
  'plan.cpp',
  'report.cpp',
  'workload.cpp',
  dependencies: [convene_dep, cli11, json, fmt],
  cpp_args: warnings,
  override_options: light_work,
)

convene_bench = executable(
  'convene-bench',
  'convene.cpp',
  'failures.cpp',
  'responsiveness.cpp',
  'sync.cpp',
  link_with: harness,
  dependencies: [convene_dep, fmt],
  cpp_args: warnings,
  override_options: light_work,
  install: true,
)

gpu_bench = []
if has_cuda_libraries
  gpu_bench = executable(
    'convene-gpu-bench',
    'gpu.cpp',
    dependencies: [convene_dep, cuda_libraries, cli11, fmt],
    cpp_args: warnings,
    override_options: light_work,
  )
endif

# The same harness around other libraries, for compare.py: `meson compile peers`.
peers = []
foreach name, peer : {
  'gloo': ['gloo.cpp', gloo],
  'openmpi': ['mpi.cpp', dependency('ompi-c', required: false, include_type: 'system')],
  'mpich': ['mpi.cpp', dependency('mpich', required: false, include_type: 'system')],
}
  if peer[1].found()
    peers += executable(
      name + '-bench',
      peer[0],
      link_with: harness,
      dependencies: [convene_dep, peer[1]],
      cpp_args: warnings + ['-O3'],  # So that Gloo's reduction, a template, is vectorised.
      build_by_default: false,
    )
  endif
endforeach
alias_target('peers', peers)
