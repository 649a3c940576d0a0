engine_sources += files('keepalives.cpp', 'tcp_state.cpp', 'tls.cpp')

bootstrap_sources += files('acceptor.cpp', 'handshake.cpp', 'hmac.cpp', 'secure_stream.cpp', 'socket.cpp')
