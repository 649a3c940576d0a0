examples = []
foreach name : ['custom_backend', 'hello', 'requests', 'train']
  examples += executable(name, name + '.cpp', dependencies: convene_dep, cpp_args: warnings)
endforeach
