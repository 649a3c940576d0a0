# The other builds with clang only declare the targets, which tells clang-tidy how they are compiled.
fuzzing = get_option('b_sanitize').contains('address')
fuzz_target = {
  'include_directories': [test_includes, public_includes],
  'dependencies': [asio, fmt, crypto],
  'cpp_args': warnings + ['-fsanitize=fuzzer-no-link'],
}

# What they reach of the library is compiled again, since measuring coverage slows every other test.
instrumented = []
if fuzzing
  sources = []
  foreach layer, names : {
    'backend': ['agreement', 'shared_order'],
    'core': ['codec', 'error', 'failure', 'handshake'],
    'link': ['contact', 'frame_reader'],
    'mesh': ['failed_ranges', 'failure', 'lanes', 'limits', 'matching', 'node', 'outbox', 'roll_call', 'shrinking', 'signature', 'ties'],
    'rendezvous': ['messages', 'store', 'store_protocol'],
    'tensor': ['names', 'tensor'],
  }
    foreach name : names
      sources += meson.project_source_root() / 'lib' / layer / name + '.cpp'
    endforeach
  endforeach
  instrumented = static_library('instrumented', sources, kwargs: fuzz_target)
endif

foreach name : ['frames', 'handshake', 'meeting', 'store']
  fuzzer = executable(
    name + '_fuzzer',
    name + '.cpp',
    link_with: instrumented,
    link_args: ['-fsanitize=fuzzer'],
    build_by_default: fuzzing,
    kwargs: fuzz_target,
  )
  if fuzzing
    test(
      'fuzz/' + name,
      fuzzer,
      args: ['-seed=1', '-runs=200000', '-max_total_time=8', '-max_len=2048', '-malloc_limit_mb=64'],
      workdir: meson.current_build_dir(),
      suite: 'fuzz',
      timeout: 120,
    )
  endif
endforeach
