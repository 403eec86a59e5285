# A project of its own, as yours would be:  cmake -S cpp/examples -B build/example -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.24)
project(cutlass_glu_example LANGUAGES CXX)

find_package(cutlass_glu REQUIRED)
find_package(CUDAToolkit REQUIRED)

enable_testing()
foreach(example experts float8 swiglu training)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE cutlass_glu::cutlass_glu CUDA::cudart_static)
  add_test(NAME ${example} COMMAND ${example})
  set_tests_properties(${example} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 60)
endforeach()
