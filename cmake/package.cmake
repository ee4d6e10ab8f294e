# What `cmake --install` adds to the libraries, so that find_package(gradshard) works.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradshard)

install(DIRECTORY core/include/ comm/include/ worker/include/ TYPE INCLUDE)
install(EXPORT gradshard NAMESPACE gradshard:: FILE gradshard-targets.cmake
        DESTINATION ${package_dir})
configure_package_config_file(cmake/gradshard-config.cmake.in gradshard-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(gradshard-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/gradshard-config.cmake
              ${PROJECT_BINARY_DIR}/gradshard-config-version.cmake
        DESTINATION ${package_dir})
