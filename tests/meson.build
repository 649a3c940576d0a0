if not get_option('tools') or not get_option('examples')
  error('The tests need the tools and the examples: enable them, or set -Dtests=false')
endif

catch2 = dependency('catch2-with-main', version: '>=3', include_type: 'system', default_options: ['tests=false', 'werror=false'])
python = find_program('python3')

test_includes = [include_directories('.'), private_includes]
# The oracle does far more work than the tests around it, whose build time is what counts.
oracle = static_library('oracle', 'support/oracle.cpp', include_directories: test_includes, dependencies: convene_dep, cpp_args: warnings)
test_target = {
  'include_directories': test_includes,
  'link_with': oracle,
  'dependencies': [convene_dep, fmt, highway, catch2],
  'cpp_args': warnings + highway_args,
  'override_options': ['optimization=1', 'unity=on'],
}

light_test_target = test_target + {'override_options': test_target['override_options'] + light_work}

subdir('contract')
if cxx.get_id() == 'clang'
  subdir('fuzz')
endif

units = {
  'core': ['core/core_test.cpp', 'core/poller_test.cpp'],
  'tensor': ['tensor/kernels_test.cpp', 'tensor/tensor_test.cpp'],
  'sync': ['sync/barrier_test.cpp', 'sync/condition_test.cpp', 'sync/threads_test.cpp'],
  'link': ['link/link_test.cpp'],
  'mesh': ['mesh/node_test.cpp', 'mesh/shrink_simulation.cpp', 'mesh/traffic_simulation.cpp'],
  'cpu': ['cpu/cpu_test.cpp'],
  'backend': ['backend/agreement_simulation.cpp', 'backend/backend_test.cpp', 'backend/barrier_backend_test.cpp', 'backend/shared_order_simulation.cpp'],
  'comm': ['comm/arguments_test.cpp', 'comm/groups_test.cpp', 'comm/loop_test.cpp', 'comm/tokens_test.cpp'],
}
# The simulations have one thread, so ThreadSanitizer would only slow them.
selection = get_option('b_sanitize') == 'thread' ? ['~[seeded]'] : []
foreach suite, sources : units
  target = suite in ['tensor', 'mesh', 'backend', 'comm'] ? test_target : light_test_target
  test(suite, executable(suite + '_test', sources, kwargs: target), args: selection, suite: suite, timeout: 300)
endforeach

actor = executable('actor', 'support/actor.cpp', kwargs: light_test_target)
compiler = cxx.cmd_array()
if sanitized
  compiler += '-fsanitize=' + get_option('b_sanitize')
endif
script_settings = {'BUILD_ROOT': meson.project_build_root(), 'BUILD_COMPILER': ' '.join(compiler)}
scripts = [
  'comm/test_loss',
  'link/test_links',
  'link/test_liveness',
  'rendezvous/test_connect',
  'rendezvous/test_loss',
  'rendezvous/test_restart',
  'rendezvous/test_secret',
  'rendezvous/test_store',
  'rendezvous/test_strays',
  'tools/test_programs',
  'tools/test_run',
]
foreach script : scripts
  test(
    script,
    python,
    args: ['-B', '-m', 'unittest', script + '.py'],
    workdir: meson.current_source_dir(),
    env: script_settings,
    depends: [actor, contract, convene_run, convene_bench, examples],
    suite: script.split('/')[0],
    timeout: 600,
  )
endforeach

if has_cuda
  subdir('stand_in')
  subdir('nccl')
endif
