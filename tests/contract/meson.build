# `detail::start`, which nccl/staging.cpp intercepts.
start_symbol = '_ZN7convene6detail5startERNS0_10membershipERNS0_9operationERKN4asio17cancellation_slotE'
contract_target = test_target + {
  'cpp_args': test_target['cpp_args'] + ['-DCONVENE_START_SYMBOL="' + start_symbol + '"'],
  'link_args': '-Wl,--wrap=' + start_symbol,
}

contract = executable(
  'contract',
  'cancellation.cpp',
  'groups.cpp',
  'lanes.cpp',
  'loss.cpp',
  'main.cpp',
  'memory.cpp',
  'mismatch.cpp',
  'order.cpp',
  'results.cpp',
  'trial.cpp',
  '../nccl/aborts.cpp',
  '../nccl/device.cpp',
  '../nccl/hazards.cpp',
  '../nccl/staging.cpp',
  '../nccl/streams.cpp',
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
      if algorithm != 'direct' or link == 'tcp'
        runs += [['', ranks, link, algorithm, [], {}]]
      endif
    endforeach
  endforeach
  foreach algorithm : ['auto', 'gloo']
    runs += [['four threads', 3, link, algorithm, ['--threads', '4'], {}]]
    runs += [['crowded', 2, link, algorithm, ['a_hundred_thousand_in_flight'], {}]]
    if link != 'local'
      runs += [['stopping and exiting', 3, link, algorithm, stopping_and_exiting, {}]]
      runs += [['large', 2, link, algorithm, ['more_than_two_gibibytes'], {}]]
    endif
  endforeach
  runs += [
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
  ['io_uring, four threads', 5, 'tcp', 'auto', ['--threads', '4'], {'CONVENE_IO': 'uring'}],
  ['io_uring', 8, 'tcp', 'gloo', [], {'CONVENE_IO': 'uring'}],
  ['mixed with TCP', 5, 'shm', 'auto', [], {'CONTRACT_MIXED_LINKS': '1'}],
  ['a million lanes', 2, 'shm', 'auto', ['a_million_lanes_leave_nothing'], {}],
  ['cancellations', 2, 'shm', 'gloo', ['cancellations_leave_nothing'], {}],
  ['cancellations', 2, 'tcp', 'direct', ['cancellations_leave_nothing'], {}],
  ['lanes that never wait', 2, 'local', 'auto', ['lanes_that_never_wait_leave_nothing'], {}],
  ['past the flat algorithms', 19, 'local', 'auto', ['every_count_and_placement'], {}],
]

foreach run : runs
  # More ranks or more load on one thread each would only take ThreadSanitizer longer.
  has_threads = run[4].contains('--threads')
  if get_option('b_sanitize') == 'thread' and not has_threads and (run[1] > 2 or run[4].length() > 0)
    continue
  endif
  local = run[2] == 'local'
  test(
    '@0@ ranks, @1@, @2@'.format(run[1], run[2], run[3]) + (run[0] == '' ? '' : ', ' + run[0]),
    local ? contract : convene_run,
    args: (local ? ['--local', run[1].to_string()] : ['-n', run[1].to_string(), contract]) + run[4],
    env: {'CONVENE_LINK': local or run[2] == 'shm' ? 'auto' : 'tcp', 'CONVENE_ALGORITHM': run[3]} + run[5],
    suite: run[0] == 'large' ? 'large' : 'contract',
    is_parallel: run[0] != 'large',
    timeout: 300,
  )
endforeach
