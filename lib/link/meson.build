traffic_sources += files(
  'arena.cpp',
  'arena_window.cpp',
  'epoll_driver.cpp',
  'frame_reader.cpp',
  'local.cpp',
  'peer_address.cpp',
  'process_memory.cpp',
  'segment.cpp',
  'shm.cpp',
  'tcp.cpp',
  'tls_stream.cpp',
  'uring_driver.cpp',
  'window_reaper.cpp',
)

bootstrap_sources += files(
  'shm_handshake.cpp',
  'wireup.cpp',
)
