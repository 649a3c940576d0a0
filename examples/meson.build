examples = []
foreach name : ['hello', 'requests', 'train']
  examples += executable(name, name + '.cpp', dependencies: convene_dep, cpp_args: warnings)
endforeach
