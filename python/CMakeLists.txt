find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_engine STABLE_ABI NB_DOMAIN gradshard NB_SUPPRESS_WARNINGS
  arrays.cpp
  cluster.cpp
  collection.cpp
  hash.cpp
  module.cpp
  process_group.cpp
  ragged.cpp
  records.cpp
  shared_cluster.cpp
  sparse.cpp
  table.cpp)
gradshard_layer(python USES comm)
target_link_libraries(_engine PRIVATE gradshard gradshard::layer::python fmt::fmt ${CMAKE_DL_LIBS})
target_include_directories(_engine SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(_engine PRIVATE ${XXHASH_LIBRARY})
target_compile_definitions(_engine PRIVATE GRADSHARD_VERSION="${PROJECT_VERSION}")
set_target_properties(_engine PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
nanobind_add_stub(engine_stub MODULE _engine OUTPUT _engine.pyi
                  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt
                  PYTHON_PATH $<TARGET_FILE_DIR:_engine> DEPENDS _engine)
install(TARGETS _engine DESTINATION . COMPONENT runtime)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_engine.pyi DESTINATION . COMPONENT runtime)

if(GRADSHARD_HAS_MPI)
  add_library(gradshard_python_mpi MODULE mpi_plugin.cpp)
  target_link_libraries(gradshard_python_mpi PRIVATE gradshard_mpi gradshard::layer::python)
  target_compile_definitions(_engine PRIVATE GRADSHARD_HAS_MPI)
  install(TARGETS gradshard_python_mpi DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT runtime)
endif()
