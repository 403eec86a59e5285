find_package(CUDAToolkit 12.8 REQUIRED)

string(REGEX REPLACE "[ ,]+" ";" architectures "${CUTLASS_GLU_ARCHITECTURES}")
list(TRANSFORM architectures REPLACE "\\.|a$" "")
list(REMOVE_DUPLICATES architectures)
list(SORT architectures COMPARE NATURAL)
if(NOT architectures MATCHES "^([89][0-9]|1[0-9][0-9])(;[0-9]+)*$")
  message(FATAL_ERROR "cutlass_glu: CUTLASS_GLU_ARCHITECTURES is '${CUTLASS_GLU_ARCHITECTURES}'; "
                      "expected compute capabilities of 80 or more, such as 80;90")
endif()

# The generator decides which sources there are, so it runs while configuring, and again when it changes.
set(generated_dir "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(GLOB generator CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/cutlass_glu/_codegen/*.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator})
include(cmake/gates.cmake)
execute_process(COMMAND ${CUTLASS_PYTHON} -m _codegen "${generated_dir}" ${architectures} ${traced_gates}
                WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/cutlass_glu"
                OUTPUT_VARIABLE generated OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(sources
    ${generated}
    src/kernels/gate_backward.cu
    src/kernels/casts.cu
    src/kernels/gate_pass.cu
    src/kernels/products.cu
    src/kernels/row_copy.cu
    src/kernels/sm90/choice_sum.cu
    src/kernels/sm90/largest_cluster.cu
    src/kernels/sm90/rounding.cu
    src/kernels/sm90/routing.cu
    src/kernels/sm90/row_sums.cu
    src/kernels/sm90/weighting.cu
    src/kernels/sm90/tensor_map.cpp
    src/api.cpp
    src/cards.cpp
    src/context.cpp
    src/cost_model.cpp
    src/device.cpp
    src/experts.cpp
    src/experts_backward.cpp
    src/loaded_kernels.cpp
    src/planner.cpp
    src/scales.cpp
    src/validate.cpp)
add_library(cutlass_glu SHARED ${sources})
add_library(cutlass_glu::cutlass_glu ALIAS cutlass_glu)

# Portable code goes through the front end once, for the oldest architecture. Its PTX serves unlisted cards.
list(GET architectures 0 oldest)
set(portable_code "-gencode=arch=compute_${oldest},code=compute_${oldest}")
foreach(architecture IN LISTS architectures)
  list(APPEND portable_code "-gencode=arch=compute_${oldest},code=sm_${architecture}")
endforeach()
foreach(source IN LISTS sources)
  if(source MATCHES "/(sm90_|kernels/sm90/)[^/]*\\.cu$")
    set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
  elseif(source MATCHES "\\.cu$")
    set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS "${portable_code}")
  endif()
endforeach()

target_include_directories(cutlass_glu
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
  PRIVATE src "${generated_dir}")
target_include_directories(cutlass_glu SYSTEM PRIVATE "${CUTLASS_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
target_compile_features(cutlass_glu PUBLIC cxx_std_17)
# Device assertions would serialise wgmma, so they are off in every build type.
target_compile_definitions(cutlass_glu PRIVATE NDEBUG)
target_compile_options(cutlass_glu PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-spills;-Xfatbin=-compress-all>")
# A private CUDA runtime cannot clash with the caller's, and loads on machines without a driver.
target_link_options(cutlass_glu PRIVATE "LINKER:--exclude-libs,ALL")
set_target_properties(cutlass_glu PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)

# For the bindings and the tests, which also use the private headers.
add_library(cutlass_glu_internal INTERFACE)
target_include_directories(cutlass_glu_internal INTERFACE src)
target_link_libraries(cutlass_glu_internal INTERFACE cutlass_glu)
