graph_sources = files(
  'action_runner.cpp',
  'call_op.cpp',
  'compile.cpp',
  'edge_io.cpp',
  'execution_table.cpp',
  'graph.cpp',
  'plan.cpp',
  'printing.cpp',
  'runner.cpp',
  'schedule.cpp',
  'task_runner.cpp',
)
