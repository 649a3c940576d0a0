if not get_option('tools') or not get_option('examples')
  error('The tests need the tools and the examples: enable them, or set -Dtests=false')
endif

catch2 = dependency('catch2-with-main', version: '>=3', include_type: 'system', default_options: ['tests=false', 'werror=false'])

test_includes = [include_directories('.'), private_includes]
# The oracle does far more work than the tests around it, and touches only memory of its own.
oracle = static_library(
  'oracle',
  'support/layouts.cpp',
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
unoptimised_test_target = test_target + {'override_options': ['optimization=0', 'unity=on']}

# ThreadSanitizer would only slow what has one thread, as the simulations do, so that is left out.
for_threads = get_option('b_sanitize') == 'thread'

# These start first, or one of them would be left running alone at the end.
longest = ['mesh', 'link/test_tls', 'package/test_sources']

subdir('contract')
if cxx.get_id() == 'clang'
  subdir('fuzz')
endif

# Each program is [its suite, how it is compiled, its sources].
unit_tests = {
  'mesh': ['mesh', test_target, ['mesh/agree_simulation.cpp', 'mesh/loss_test.cpp', 'mesh/partition_simulation.cpp', 'mesh/protocol_test.cpp', 'mesh/shrink_simulation.cpp', 'mesh/shrink_test.cpp', 'mesh/status_queries_test.cpp', 'mesh/stream_simulation.cpp', 'mesh/traffic_simulation.cpp']],
  'agreement': ['backend', test_target, ['backend/agreement_simulation.cpp', 'backend/shared_order_simulation.cpp']],
  'tensor': ['tensor', test_target, ['tensor/dlpack_test.cpp', 'tensor/kernels_test.cpp', 'tensor/strided_test.cpp', 'tensor/tensor_test.cpp']],
  'core': ['core', light_test_target, ['core/core_test.cpp', 'core/spin_policy_test.cpp', 'core/strand_test.cpp']],
  'async': ['async', light_test_target, ['async/poller_test.cpp', 'async/progress_loop_test.cpp']],
  'sync': ['sync', light_test_target, ['sync/barrier_test.cpp', 'sync/condition_test.cpp', 'sync/threads_test.cpp']],
  'link': ['link', light_test_target, ['link/arena_test.cpp', 'link/copy_chooser_test.cpp', 'link/link_test.cpp', 'link/tls_test.cpp']],
  'store': ['bootstrap', unoptimised_test_target, ['bootstrap/store_test.cpp']],
  'cpu': ['cpu', light_test_target, ['cpu/cpu_test.cpp']],
  'observe': ['observe', unoptimised_test_target, ['observe/observer_test.cpp', 'observe/trace_test.cpp']],
  'backend': ['backend', unoptimised_test_target, ['backend/backend_test.cpp', 'backend/barrier_backend_test.cpp']],
  'comm': ['comm', unoptimised_test_target, ['comm/arguments_test.cpp', 'comm/ending_test.cpp', 'comm/groups_test.cpp', 'comm/batch_test.cpp', 'comm/call_log_test.cpp', 'comm/large_group_test.cpp', 'comm/loop_test.cpp', 'comm/tokens_test.cpp']],
  'transfer': ['transfer', light_test_target, ['transfer/bundle_test.cpp', 'transfer/fast_path_test.cpp', 'transfer/keyed_test.cpp', 'transfer/lifetime_test.cpp', 'transfer/manifest_test.cpp', 'transfer/registry_test.cpp', 'transfer/reshard_plan_test.cpp']],
  'elastic': ['elastic', unoptimised_test_target, ['elastic/acceptor_test.cpp', 'elastic/join_test.cpp']],
  'graph': ['graph', unoptimised_test_target, ['graph/graph_test.cpp', 'graph/plan_test.cpp']],
}

# The cases with these tags take most of their program's time, so each tag is a test of its own.
run_apart = {'mesh': ['partitions', 'agreeing'], 'transfer': ['long_offers', 'short_offers']}

foreach name, program : unit_tests
  if for_threads and name in ['mesh', 'agreement', 'tensor']
    continue
  endif
  built = executable(name + '_test', program[2], kwargs: program[1])
  how = {'suite': program[0], 'priority': name in longest ? 1 : 0, 'timeout': 600}
  the_rest = []
  foreach tag : run_apart.get(name, [])
    test(f'@name@, @tag@', built, args: f'[@tag@]', kwargs: how)
    the_rest += f'~[@tag@]'
  endforeach
  test(name, built, args: the_rest, kwargs: how)
endforeach

# It replaces the allocation functions, which ThreadSanitizer's runtime does not allow.
if not for_threads
  allocation_test = executable(
    'allocation_test',
    'async/allocation_test.cpp',
    'comm/allocation_test.cpp',
    'support/shortage.cpp',
    'sync/allocation_test.cpp',
    link_args: '-Wl,--wrap=aligned_alloc',
    kwargs: unoptimised_test_target,
  )
  test('allocation', allocation_test, args: '~[async]~[sync]', suite: 'comm', priority: 1, timeout: 900)
  foreach suite : ['async', 'sync']
    test('allocation in ' + suite, allocation_test, args: f'[@suite@]', suite: suite, timeout: 300)
  endforeach
endif

actor = executable('actor', 'support/actor.cpp', kwargs: light_test_target)
member = executable('member', 'elastic/member.cpp', kwargs: unoptimised_test_target)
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
  'bootstrap/test_connect',
]
if not for_threads
  scripts += [
    'comm/test_loss',
    'comm/test_partitions',
    'cpu/test_hosts',
    'elastic/test_deaths',
    'elastic/test_eviction',
    'elastic/test_growth',
    'elastic/test_hosts',
    'elastic/test_strays',
    'link/test_links',
    'link/test_liveness',
    'link/test_tls',
    'bootstrap/test_access',
    'bootstrap/test_addresses',
    'bootstrap/test_environment',
    'bootstrap/test_jobs',
    'bootstrap/test_loss',
    'bootstrap/test_restart',
    'bootstrap/test_secret',
    'bootstrap/test_store',
    'bootstrap/test_strays',
    'tools/test_check',
    'tools/test_nodes',
    'tools/test_run',
  ]
endif
if not sanitized
  scripts = ['package/test_sources', 'package/test_installation', 'package/test_headers', 'package/test_asio_guard'] + scripts
  scripts += ['launchers/test_libtorch', 'manual/test_code', 'manual/test_internals', 'manual/test_pages', 'tools/test_programs', 'tools/test_summary']
endif

# What the scripts of a suite run besides convene-run, and so all that is built for that suite.
installed = sanitized ? [] : [libconvene, libconvene_shared, convene_bench]
programs_of = {
  'comm': [actor, contract],
  'cpu': [actor, contract],
  'elastic': [member],
  'examples': examples,
  'launchers': [actor, installed],
  'link': [actor, contract],
  'manual': installed,
  'observe': [actor, contract, examples],
  'package': installed,
  'bootstrap': [actor],
  'tools': [actor, installed],
}
foreach script : scripts
  suite = script.split('/')[0]
  test(
    script,
    python,
    args: ['-B', '-m', 'unittest', script + '.py'],
    workdir: meson.current_source_dir(),
    env: script_settings,
    depends: [convene_run, programs_of[suite]],
    suite: suite,
    priority: script in longest ? 1 : 0,
    timeout: 1200,
  )
endforeach

if has_cuda
  subdir('stand_in')
  subdir('nccl')
endif
