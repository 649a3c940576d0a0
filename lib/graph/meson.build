graph_sources = files(
  'call_op.cpp',
  'compile.cpp',
  'edges.cpp',
  'graph.cpp',
  'plan.cpp',
  'printing.cpp',
  'runner.cpp',
  'runner_executions.cpp',
  'runner_transfers.cpp',
  'schedule.cpp',
  'task_runner.cpp',
)
