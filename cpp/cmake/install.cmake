# The CMake package for C++ users. It has no dependencies, so the exported targets are its whole config file.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/cutlass_glu")
set_target_properties(cutlass_glu PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
install(TARGETS cutlass_glu EXPORT cutlass_glu INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY cpp/include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT cutlass_glu NAMESPACE cutlass_glu:: FILE cutlass_gluConfig.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(cutlass_gluConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/cutlass_gluConfigVersion.cmake" DESTINATION "${package_dir}")
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION "${CMAKE_INSTALL_DOCDIR}")
install(FILES "${CUTLASS_LICENSE}" DESTINATION "${CMAKE_INSTALL_DOCDIR}" RENAME CUTLASS-LICENSE.txt)
