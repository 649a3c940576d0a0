# They do little work, so optimising them would cost more time than it saves.
light_scenarios = static_library(
  'light_scenarios',
  'agreeing.cpp',
  'groups.cpp',
  'lanes.cpp',
  'loss.cpp',
  'mismatch.cpp',
  '../elastic/scenarios.cpp',
  '../graph/scenarios.cpp',
  '../nccl/aborts.cpp',
  '../nccl/foreign.cpp',
  '../nccl/hazards.cpp',
  '../nccl/setups.cpp',
  '../nccl/streams.cpp',
  '../nccl/strided_hazards.cpp',
  '../nccl/turn_hazards.cpp',
  '../nccl/turns.cpp',
  '../transfer/allocating.cpp',
  '../transfer/any_rank.cpp',
  '../transfer/batches.cpp',
  '../transfer/bundles.cpp',
  '../transfer/channels.cpp',
  '../transfer/keyed.cpp',
  '../transfer/rows.cpp',
  '../transfer/values.cpp',
  '../transfer/store.cpp',
  '../transfer/streams.cpp',
  '../transfer/resharding.cpp',
  '../transfer/strided.cpp',
  include_directories: test_includes,
  dependencies: [convene_dep, fmt],
  cpp_args: warnings,
  override_options: ['optimization=0', 'unity=on'],
)

# `detail::start`, which nccl/staging.cpp intercepts.
start_symbol = '_ZN7convene6detail5startERNS0_11comm_handleERNS0_9comm_callERKN4asio17cancellation_slotE'
contract_target = test_target + {
  'cpp_args': test_target['cpp_args'] + ['-DCONVENE_START_SYMBOL="' + start_symbol + '"'],
  'link_args': '-Wl,--wrap=' + start_symbol,
  'link_whole': light_scenarios,
}

contract = executable(
  'contract',
  '../graph/recipe.cpp',
  'cancellation.cpp',
  'single_copy.cpp',
  'main.cpp',
  'memory.cpp',
  'order.cpp',
  'results.cpp',
  'trial.cpp',
  '../nccl/device.cpp',
  '../nccl/staging.cpp',
  kwargs: contract_target,
)

stopping_and_exiting = ['a_stopped_rank_delays_no_cancellation', 'a_root_that_exits_loses_nothing']

sizes = sanitized ? [2, 3, 5] : [2, 3, 5, 8]

# A way to run the suite: [name, ranks, link, algorithm, more arguments, more variables].
runs = []
foreach link : ['local', 'shm', 'tcp']
  # One rank has no links, so as a process it is the same for both.
  if link != 'tcp'
    runs += [['', 1, link, 'auto', [], {}]]
  endif
  foreach ranks : sizes
    foreach algorithm : ['auto', 'gloo', 'direct']
      # On one host and at these sizes, auto is direct.
      repeats = algorithm == 'direct' and link != 'tcp'
      # Under sanitizers each algorithm meets each link at one size, and two ranks meet each link.
      seen_already = sanitized and ranks != (link == 'local' ? 5 : 3) and [ranks, algorithm] != [2, 'auto']
      if not repeats and not seen_already
        runs += [['', ranks, link, algorithm, [], {}]]
      endif
    endforeach
  endforeach
  foreach algorithm : ['auto', 'gloo']
    if not sanitized or algorithm == (link == 'shm' ? 'auto' : 'gloo')
      runs += [['four threads', 3, link, algorithm, ['--threads', '4'], {}]]
    endif
    runs += [['crowded', 2, link, algorithm, ['a_hundred_thousand_in_flight'], {}]]
    if link != 'local'
      runs += [['stopping and exiting', 3, link, algorithm, stopping_and_exiting, {}]]
      runs += [['large', 2, link, algorithm, ['more_than_two_gibibytes'], {}]]
    endif
  endforeach
  runs += [
    ['random graphs', 6, link, link == 'shm' ? 'gloo' : 'auto', ['--threads', link == 'local' ? '4' : '1', 'many_random_graphs'], {}],
    ['a fast sender', 2, link, 'auto', ['a_fast_sender_does_not_grow_its_receiver'], {}],
    ['a flood', 2, link, 'auto', ['a_flood_breaks_only_the_lane_that_it_is_on'], {}],
  ]
endforeach
foreach backend : ['barrier', 'ordered']
  named = backend + ' backend'
  chosen = {'CONTRACT_BACKEND': backend}
  foreach ranks : sanitized ? [2] : [1] + sizes
    runs += [[named, ranks, 'local', 'auto', [], chosen]]
  endforeach
  runs += [[named + ', four threads', 3, 'local', 'auto', ['--threads', '4'], chosen]]
endforeach
foreach scenario : ['cancellations_leave_nothing'] + (sanitized ? [] : ['a_hundred_thousand_in_flight'])
  runs += [['barrier backend, ' + scenario, 2, 'local', 'auto', [scenario], {'CONTRACT_BACKEND': 'barrier'}]]
endforeach
runs += [
  ['io_uring, stopping and exiting', 3, 'tcp', 'auto', stopping_and_exiting, {'CONVENE_IO': 'uring'}],
  ['io_uring', 2, 'tcp', 'auto', [], {'CONVENE_IO': 'uring'}],
  ['io_uring, four threads', sanitized ? 3 : 5, 'tcp', 'auto', ['--threads', '4'], {'CONVENE_IO': 'uring'}],
  ['io_uring', sanitized ? 3 : 8, 'tcp', 'gloo', [], {'CONVENE_IO': 'uring'}],
  ['mixed with TCP', 5, 'shm', 'auto', [], {'CONTRACT_MIXED_LINKS': '1'}],
  ['no single copy', 2, 'shm', 'auto', [], {'CONVENE_SINGLE_COPY': 'off'}],
  # Every wait is then a sleep, so a lost wake-up is a hang.
  ['no spinning', 2, 'shm', 'auto', [], {'CONVENE_SPIN': 'off'}],
  ['no spinning', 2, 'tcp', 'auto', [], {'CONVENE_SPIN': 'off'}],
  ['no sleeping', 2, 'shm', 'auto', ['a_timeout_names_the_absent_rank'], {'CONVENE_SPIN': 'forever'}],
  ['a million lanes', 2, 'shm', 'auto', ['a_million_lanes_leave_nothing'], {}],
  ['cancellations', 2, 'shm', 'gloo', ['cancellations_leave_nothing'], {}],
  ['cancellations', 2, 'tcp', 'direct', ['cancellations_leave_nothing'], {}],
  ['transfers', 2, 'shm', 'auto', ['transfers_leave_nothing'], {}],
  ['abandoned keys', 2, 'shm', 'auto', ['abandoned_keys_leave_nothing'], {}],
  ['abandoned keys', 2, 'tcp', 'auto', ['abandoned_keys_leave_nothing'], {}],
  ['agreements', 3, 'shm', 'auto', ['agreements_leave_nothing'], {}],
  ['graphs', 2, 'shm', 'auto', ['graphs_leave_nothing'], {}],
  ['lanes that never wait', 2, 'local', 'auto', ['lanes_that_never_wait_leave_nothing'], {}],
  ['past the flat algorithms', 19, 'local', 'auto', ['every_count_and_placement', 'every_dtype_and_reduction', 'a_late_rank_fails_what_others_cancelled'], {}],
]

foreach run : runs
  local = run[2] == 'local'
  # With one thread to a loop, ThreadSanitizer gains nothing from more ranks, load or algorithms.
  is_basic = run[0] == '' and run[1] == 2 and run[3] == 'auto'
  if for_threads and not run[4].contains('--threads') and not is_basic
    continue
  endif
  test(
    '@0@ ranks, @1@, @2@'.format(run[1], run[2], run[3]) + (run[0] == '' ? '' : ', ' + run[0]),
    local ? contract : convene_run,
    args: (local ? ['--local', run[1].to_string()] : ['-n', run[1].to_string(), contract]) + run[4],
    env: {'CONVENE_LINK': local or run[2] == 'shm' ? 'auto' : run[2], 'CONVENE_ALGORITHM': run[3]} + run[5],
    suite: run[0] == 'large' ? 'large' : 'contract',
    is_parallel: run[0] != 'large',
    timeout: 300,
  )
endforeach
