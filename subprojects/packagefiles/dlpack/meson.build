project('dlpack', 'cpp', version: '1.3', license: 'Apache-2.0')

dlpack_dep = declare_dependency(include_directories: include_directories('include', is_system: true))
