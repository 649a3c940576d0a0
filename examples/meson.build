examples = []
foreach name : ['hello', 'train']
  examples += executable(name, name + '.cpp', dependencies: convene_dep, cpp_args: warnings)
endforeach
