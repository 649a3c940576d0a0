examples = {}
foreach name : ['hello', 'train']
  examples += {name: executable(name, name + '.cpp', dependencies: convene_dep, cpp_args: warnings)}
endforeach
