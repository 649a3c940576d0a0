# Each target is NAME.cpp, with the files of lib/ whose coverage guides it. They are compiled again
# here, because instrumenting the library would slow every other test.
fuzz_targets = {
  'frames': [
    'link/frame_reader.cpp',
    'mesh/agreement.cpp',
    'mesh/failure.cpp',
    'mesh/lanes.cpp',
    'mesh/limits.cpp',
    'mesh/matching.cpp',
    'mesh/shrinking.cpp',
  ],
  'handshake': ['core/handshake.cpp'],
  'meeting': ['core/codec.cpp', 'link/contact.cpp', 'rendezvous/messages.cpp'],
  'store': ['rendezvous/store.cpp', 'rendezvous/store_protocol.cpp'],
}

# The other builds with clang only declare them, which tells clang-tidy how they are compiled.
fuzzing = get_option('b_sanitize').contains('address')
foreach name, guides : fuzz_targets
  sources = [name + '.cpp']
  foreach guide : guides
    sources += meson.project_source_root() / 'lib' / guide
  endforeach
  fuzzer = executable(
    name + '_fuzzer',
    sources,
    include_directories: test_includes,
    dependencies: [convene_dep, fmt, crypto],
    cpp_args: warnings + ['-fsanitize=fuzzer-no-link'],
    link_args: ['-fsanitize=fuzzer'],
    build_by_default: fuzzing,
  )
  if fuzzing
    test(
      'fuzz/' + name,
      fuzzer,
      args: ['-seed=1', '-runs=200000', '-max_total_time=4', '-max_len=2048', '-malloc_limit_mb=64'],
      workdir: meson.current_build_dir(),
      suite: 'fuzz',
      timeout: 120,
    )
  endif
endforeach
