if not get_option('tools') or not get_option('examples')
  error('The tests need the tools and the examples: enable them, or set -Dtests=false')
endif

catch2 = dependency('catch2-with-main', version: '>=3', include_type: 'system', default_options: ['tests=false', 'werror=false'])

test_includes = [include_directories('.'), private_includes]
# The oracle does far more work than the tests around it, and touches only memory of its own.
oracle = static_library(
  'oracle',
  'support/oracle.cpp',
  include_directories: test_includes,
  dependencies: convene_dep,
  cpp_args: warnings + ['-fno-semantic-interposition', '-fno-sanitize=all'],
  override_options: ['optimization=3'],
)
test_target = {
  'include_directories': test_includes,
  'link_with': oracle,
  'dependencies': [convene_dep, fmt, highway, dlpack, json, catch2],
  'cpp_args': warnings + highway_args,
  'override_options': ['optimization=1', 'unity=on'],
}

light_test_target = test_target + {'override_options': test_target['override_options'] + light_work}

# ThreadSanitizer would only slow what has one thread, as the simulations do, so that is left out.
for_threads = get_option('b_sanitize') == 'thread'

subdir('contract')
if cxx.get_id() == 'clang'
  subdir('fuzz')
endif

units = {
  'core': ['core/core_test.cpp', 'core/poller_test.cpp', 'core/spin_policy_test.cpp', 'core/tls_test.cpp'],
  'tensor': ['tensor/dlpack_test.cpp', 'tensor/kernels_test.cpp', 'tensor/tensor_test.cpp'],
  'sync': ['sync/barrier_test.cpp', 'sync/condition_test.cpp', 'sync/threads_test.cpp'],
  'link': ['link/arena_test.cpp', 'link/link_test.cpp'],
  'observe': ['observe/observer_test.cpp', 'observe/trace_test.cpp'],
  'mesh': ['mesh/line_simulation.cpp', 'mesh/node_test.cpp', 'mesh/partition_simulation.cpp', 'mesh/shrink_simulation.cpp', 'mesh/shrink_test.cpp', 'mesh/traffic_simulation.cpp'],
  'cpu': ['cpu/cpu_test.cpp'],
  'backend': ['backend/agreement_simulation.cpp', 'backend/backend_test.cpp', 'backend/barrier_backend_test.cpp', 'backend/shared_order_simulation.cpp'],
  'comm': ['comm/arguments_test.cpp', 'comm/ending_test.cpp', 'comm/groups_test.cpp', 'comm/loop_test.cpp', 'comm/tokens_test.cpp'],
  'transfer': ['transfer/bundle_test.cpp', 'transfer/lifetime_test.cpp', 'transfer/manifest_test.cpp', 'transfer/registry_test.cpp', 'transfer/shortcut_test.cpp'],
  'graph': ['graph/graph_test.cpp', 'graph/plan_test.cpp'],
}
selection = for_threads ? ['~[seeded]'] : []
foreach suite, sources : units
  if for_threads and suite in ['tensor', 'mesh']
    continue
  endif
  target = suite in ['tensor', 'mesh', 'backend'] ? test_target : light_test_target
  if suite in ['comm', 'graph', 'observe']
    target += {'override_options': ['optimization=0', 'unity=on']}
  endif
  test(suite, executable(suite + '_test', sources, kwargs: target), args: selection, suite: suite, timeout: 300)
endforeach

# It replaces the allocation functions, which ThreadSanitizer's runtime does not allow.
if not for_threads
  allocation_test = executable(
    'allocation_test',
    'comm/allocation_test.cpp',
    link_args: '-Wl,--wrap=aligned_alloc',
    kwargs: test_target + {'override_options': ['optimization=0']},
  )
  test('allocation', allocation_test, suite: 'comm', timeout: 300)
endif

actor = executable('actor', 'support/actor.cpp', kwargs: light_test_target)
compiler = cxx.cmd_array()
if sanitized
  compiler += '-fsanitize=' + get_option('b_sanitize')
endif
script_settings = {'BUILD_ROOT': meson.project_build_root(), 'BUILD_COMPILER': ' '.join(compiler)}
scripts = [
  'examples/test_server',
  'examples/test_examples',
  'launchers/test_mpi',
  'launchers/test_torch',
  'observe/test_trace',
  'rendezvous/test_connect',
]
if not for_threads
  scripts += [
    'comm/test_loss',
    'comm/test_partitions',
    'cpu/test_hosts',
    'link/test_links',
    'link/test_liveness',
    'link/test_tls',
    'rendezvous/test_access',
    'rendezvous/test_addresses',
    'rendezvous/test_environment',
    'rendezvous/test_jobs',
    'rendezvous/test_loss',
    'rendezvous/test_restart',
    'rendezvous/test_secret',
    'rendezvous/test_store',
    'rendezvous/test_strays',
    'tools/test_check',
    'tools/test_nodes',
    'tools/test_run',
  ]
endif
programs = [actor, contract, convene_run, examples]
if not sanitized
  scripts = ['package/test_sources', 'package/test_installation', 'package/test_headers', 'package/test_asio_guard', 'package/test_fmt'] + scripts
  scripts += ['launchers/test_libtorch', 'manual/test_code', 'manual/test_pages', 'tools/test_programs']
  programs += [convene_bench, libconvene_shared]
endif
foreach script : scripts
  test(
    script,
    python,
    args: ['-B', '-m', 'unittest', script + '.py'],
    workdir: meson.current_source_dir(),
    env: script_settings,
    depends: programs,
    suite: script.split('/')[0],
    timeout: 1200,
  )
endforeach

if has_cuda
  subdir('stand_in')
  subdir('nccl')
endif
