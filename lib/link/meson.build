library_sources += files(
  'arena.cpp',
  'contact.cpp',
  'epoll_driver.cpp',
  'frame_reader.cpp',
  'local.cpp',
  'pairing.cpp',
  'process_desk.cpp',
  'segment.cpp',
  'shm.cpp',
  'shm_handshake.cpp',
  'tcp.cpp',
  'uring_driver.cpp',
)
