traffic_sources += files(
  'arena.cpp',
  'arena_window.cpp',
  'contact.cpp',
  'epoll_driver.cpp',
  'frame_reader.cpp',
  'local.cpp',
  'process_desk.cpp',
  'segment.cpp',
  'shm.cpp',
  'tcp.cpp',
  'tls_stream.cpp',
  'uring_driver.cpp',
  'window_reaper.cpp',
)

bootstrap_sources += files(
  'pairing.cpp',
  'shm_handshake.cpp',
)
