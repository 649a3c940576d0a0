stand_ins = [stand_in_cudart, stand_in_nccl]
on_stand_in = {
  'CONTRACT_BACKEND': 'nccl',
  'CONVENE_CUDART': stand_in_cudart.full_path(),
  'CONVENE_NCCL': stand_in_nccl.full_path(),
}

# A way to run the contract suite: [name, ranks, in one process, more arguments, more variables].
runs = [
  ['with the hazards', 1, true, [], {}],
  ['four threads', 3, true, ['--threads', '4'], {'CONVENE_CUDA_POLLING': 'thread'}],
]
if not sanitized
  runs += [
    ['shm', 2, false, [], {'STAND_IN_BUFFERED_SENDS': '1'}],
    ['tcp, blocking mode', 3, false, [], {'CONVENE_LINK': 'tcp', 'NCCL_COMM_BLOCKING': '1'}],
    ['with the hazards, and no revoke', 1, true, [], {'STAND_IN_NCCL_VERSION': '22703'}],
    ['another seed', 4, true, [], {'STAND_IN_SEED': '4'}],
  ]
endif
foreach run : runs
  ranks = run[1].to_string()
  test(
    '@0@ ranks, @1@'.format(ranks, run[0]),
    run[2] ? contract : convene_run,
    args: (run[2] ? ['--local', ranks] : ['-n', ranks, contract]) + run[3],
    env: on_stand_in + run[4],
    depends: stand_ins,
    suite: 'nccl',
    timeout: 300,
  )
endforeach

if not sanitized
  turn_cost = executable(
    'turn_cost',
    'device.cpp',
    'turn_cost.cpp',
    '../support/shortage.cpp',
    link_args: '-Wl,--wrap=aligned_alloc',
    kwargs: unoptimised_test_target,
  )
  test('a call in a turn costs nothing of ours', turn_cost, env: on_stand_in, depends: stand_ins, suite: 'nccl')
endif

abi = executable(
  'abi',
  'abi.cpp',
  include_directories: test_includes,
  dependencies: [convene_dep, cuda_headers],
  cpp_args: warnings,
)
test('the real libraries have every function', abi, args: has_cuda_libraries ? [cudart_path, nccl_path] : [], suite: 'nccl')

programs = [actor, contract, convene_run] + stand_ins
foreach name, main : gpu_example_mains
  programs += executable(
    name,
    'example_kernels.cpp',
    include_directories: test_includes,
    link_whole: main,
    link_with: stand_in_cudart,
    dependencies: [convene_dep, cuda_headers],
    cpp_args: warnings,
  )
endforeach

scripts = ['test_processes']
if not sanitized
  scripts += 'test_faults'
  # It has its own copy of both layers, so the linker never takes the library's.
  faulty_sources = []
  with_faults = ['backend', 'communicator', 'launch_thread', 'task', 'task_queue', 'turn_calls', 'turn_state']
  foreach source : nccl_sources + queue_sources
    faulty_sources += fs.stem(source) not in with_faults ? source : custom_target(
      input: source,
      output: 'faulty_' + fs.name(source),
      command: [python, files('mutate.py'), '@INPUT@', '@OUTPUT@'],
    )
  endforeach
  programs += executable(
    'faulty_contract',
    faulty_sources,
    objects: contract.extract_all_objects(recursive: false),
    kwargs: contract_target + {'override_options': ['optimization=0', 'unity=on']},
  )
endif
if has_cuda_libraries and not sanitized
  scripts += 'test_pack'
  programs += [gpu_bench] + gpu_examples
endif
foreach script : scripts
  test(
    'nccl/' + script,
    python,
    args: ['-B', '-m', 'unittest', 'nccl' / script + '.py'],
    workdir: meson.project_source_root() / 'tests',
    env: script_settings + {'REAL_CUDART': cudart_path, 'REAL_NCCL': nccl_path},
    depends: programs,
    suite: 'nccl',
    timeout: 600,
  )
endforeach
