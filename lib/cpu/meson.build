traffic_sources += files(
  'algorithm.cpp',
  'by_hosts.cpp',
  'direct_move.cpp',
  'direct_reduce.cpp',
  'doubling.cpp',
  'fast_path.cpp',
  'fiber.cpp',
  'fold_step.cpp',
  'gloo_algorithms.cpp',
  'gloo_transport.cpp',
  'group_facts.cpp',
  'routes.cpp',
)
