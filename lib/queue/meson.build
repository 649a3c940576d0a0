queue_sources = files(
  'open_queue.cpp',
  'turn.cpp',
  'turn_calls.cpp',
  'turn_state.cpp',
)
