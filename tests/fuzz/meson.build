# The other builds with clang only declare the targets, which tells clang-tidy how they are compiled.
fuzzing = get_option('b_sanitize').contains('address')
fuzz_target = {
  'include_directories': [test_includes, public_includes],
  'dependencies': [asio_for_targets, fmt, crypto],
  'cpp_args': warnings + ['-fsanitize=fuzzer-no-link'],
}

# What they reach of the library is compiled again, since measuring coverage slows every other test.
instrumented = []
if fuzzing
  sources = mesh_sources
  foreach layer, names : {
    'backend': ['agreement', 'shared_order'],
    'core': ['asio_guard', 'codec', 'error', 'failure'],
    'elastic': ['messages'],
    'net': ['handshake', 'hmac'],
    'link': ['frame_reader', 'peer_address'],
    'bootstrap': ['messages', 'store_protocol', 'store_table'],
    'tensor': ['buffer_cursor', 'layout', 'names', 'op_args', 'tensor'],
    'transfer': ['box', 'manifest', 'manifest_codec', 'reshard_messages', 'reshard_plan'],
  }
    foreach name : names
      sources += meson.project_source_root() / 'lib' / layer / name + '.cpp'
    endforeach
  endforeach
  # They only copy with it, which one instruction set is enough for.
  kernels = static_library(
    'plain_kernels',
    meson.project_source_root() / 'lib/tensor/kernels.cpp',
    include_directories: [test_includes, public_includes],
    dependencies: highway,
    cpp_args: '-DHWY_COMPILE_ONLY_STATIC',
    override_options: light_work,
  )
  instrumented = static_library('instrumented', sources, link_with: kernels, kwargs: fuzz_target)
endif

foreach name : ['bootstrap', 'frames', 'handshake', 'manifest', 'reshard', 'store']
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
      # A fuzzer shares its core with another test, so it computes for about half of this time.
      # Left to itself, libFuzzer would try only a few dozen bytes in this time. Its usual exit
      # status for a finding, 77, is the one that Meson takes for a skip.
      args: ['-seed=1', '-runs=200000', '-max_total_time=16', '-max_len=2048', '-len_control=0', '-malloc_limit_mb=64', '-error_exitcode=1'],
      workdir: meson.current_build_dir(),
      suite: 'fuzz',
      timeout: 120,
    )
  endif
endforeach
