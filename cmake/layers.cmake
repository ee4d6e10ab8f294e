# A layer is a directory whose sources can include only its own headers and those of the layers that
# it uses. Headers are included by their path from the project's root, which is on no include path.
# Instead each layer has an include directory that contains one link, to the layer's directory.

# gradshard_layer(DIRECTORY [USES LAYER_DIRECTORY...] [LIBRARY TARGET SOURCES FILE...])
# Defines gradshard::layer::DIRECTORY, with :: for each slash, which provides the headers of the
# layer and of all below it. SOURCES are relative to DIRECTORY, and become a part of LIBRARY.
function(gradshard_layer directory)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" LIBRARY "USES;SOURCES")
  string(MAKE_C_IDENTIFIER ${directory} name)
  set(include_directory ${PROJECT_BINARY_DIR}/layers/${name})
  cmake_path(GET directory PARENT_PATH parent)
  file(MAKE_DIRECTORY ${include_directory}/${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${directory} ${include_directory}/${directory} SYMBOLIC)

  add_library(gradshard_${name}_headers INTERFACE)
  string(REPLACE / :: alias ${directory})
  add_library(gradshard::layer::${alias} ALIAS gradshard_${name}_headers)
  target_include_directories(gradshard_${name}_headers INTERFACE ${include_directory})
  if(IS_DIRECTORY ${PROJECT_SOURCE_DIR}/${directory}/include)
    target_include_directories(gradshard_${name}_headers INTERFACE ${PROJECT_SOURCE_DIR}/${directory}/include)
  endif()
  list(TRANSFORM arg_USES REPLACE / ::)
  list(TRANSFORM arg_USES PREPEND gradshard::layer::)
  target_link_libraries(gradshard_${name}_headers INTERFACE ${arg_USES})

  if(arg_SOURCES)
    list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/${directory}/)
    gradshard_objects(gradshard_${name} ${arg_LIBRARY} ${directory} ${arg_SOURCES})
  endif()
endfunction()

# Compiles the sources in ARGN with the headers of the layer `directory`, as a part of `library`.
function(gradshard_objects target library directory)
  add_library(${target} OBJECT ${ARGN})
  string(REPLACE / :: alias ${directory})
  target_link_libraries(${target} PRIVATE gradshard::layer::${alias} gradshard_dependencies)
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()
