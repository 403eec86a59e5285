# Traces the gates in the files that CUTLASS_GLU_GATES names. Sets traced_gates to the generator's option for them.
set(traced_gates "")
if(CUTLASS_GLU_GATES)
  set(gate_files "")
  foreach(gate_file IN LISTS CUTLASS_GLU_GATES)
    cmake_path(ABSOLUTE_PATH gate_file BASE_DIRECTORY "${CMAKE_SOURCE_DIR}")
    list(APPEND gate_files "${gate_file}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${gate_files})
  set(traced_gates --gates "${CMAKE_CURRENT_BINARY_DIR}/gates.json")
  execute_process(COMMAND "${Python_EXECUTABLE}" -B -m cutlass_glu._gates.export
                          "${CMAKE_CURRENT_BINARY_DIR}/gates.json" ${gate_files}
                  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "cutlass_glu: ${Python_EXECUTABLE} could not trace the gates in CUTLASS_GLU_GATES. "
                        "It needs torch; Python_EXECUTABLE chooses another.")
  endif()
endif()
