# With CMAKE_UNITY_BUILD, the sources that a target has in one directory form one translation unit,
# so their headers are compiled once. File-local names must therefore be unique in a directory.

# The CPU kernels gain nothing, as they spend their time in the optimiser. The others are compiled
# only with CUDA, define a macro before an #include, are replaced by tests/simulation or must not
# be linked into it, or are Python bindings.
set(separate_source_regex
  "^core/kernels/cpu/|cuda|nccl|/checksum|^comm/tcp/socket|^worker/api/rendezvous|^core/io/random|^python/")

get_property(directories DIRECTORY PROPERTY SUBDIRECTORIES)
foreach(directory ${PROJECT_SOURCE_DIR} ${directories})
  get_property(targets DIRECTORY ${directory} PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    set_property(TARGET ${target} PROPERTY UNITY_BUILD_MODE GROUP)
    get_property(sources TARGET ${target} PROPERTY SOURCES)
    list(FILTER sources EXCLUDE REGEX TARGET_OBJECTS)
    foreach(source ${sources})
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${directory})
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
      # Only sanitizer builds merge the sources that are installed. Otherwise the tests run on the
      # code that users get, and the Python package's build finds its objects in ccache.
      if(path MATCHES ${separate_source_regex} OR
         NOT (GRADSHARD_SANITIZE OR path MATCHES "^(examples|tests)/"))
        continue()
      endif()
      cmake_path(GET path PARENT_PATH group)
      string(MAKE_C_IDENTIFIER ${group} group)
      set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY UNITY_GROUP ${group})
    endforeach()
  endforeach()
endforeach()
