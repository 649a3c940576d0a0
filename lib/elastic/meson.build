elastic_sources = files(
  'acceptor.cpp',
  'caller.cpp',
  'connection.cpp',
  'join.cpp',
  'listener.cpp',
  'merger.cpp',
  'messages.cpp',
)
