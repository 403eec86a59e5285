# A project of its own, as yours would be:  cmake -S cpp/examples -B build/example -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.24)
project(cutlass_glu_example LANGUAGES CXX)

find_package(cutlass_glu REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(swiglu swiglu.cpp)
target_link_libraries(swiglu PRIVATE cutlass_glu::cutlass_glu CUDA::cudart_static)

enable_testing()
add_test(NAME swiglu COMMAND swiglu)
set_tests_properties(swiglu PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 60)
