# Compilers, and the flags that every target of the project is built with.

# Clang serves the sanitizers and the fuzzer, with GCC's standard library.
set(min_gcc_version 16)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  try_compile(has_required_libstdcxx SOURCE_FROM_CONTENT libstdcxx_version.cpp
    "#include <cstddef>\nint main() { static_assert(_GLIBCXX_RELEASE >= ${min_gcc_version}); }" NO_CACHE)
  if(NOT has_required_libstdcxx)
    message(FATAL_ERROR "With Clang, gradshard requires the libstdc++ of GCC ${min_gcc_version} or "
                        "later. Add --gcc-install-dir=DIRECTORY to CMAKE_CXX_FLAGS, where DIRECTORY "
                        "contains the file that `g++ -print-libgcc-file-name` prints.")
  endif()
elseif(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR
       CMAKE_CXX_COMPILER_VERSION VERSION_LESS min_gcc_version)
  message(FATAL_ERROR "gradshard requires GCC ${min_gcc_version} or later, but ${CMAKE_CXX_COMPILER} "
                      "is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer "
                      "g++, and configure a new build directory.")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_program(CCACHE ccache)
if(CCACHE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# Without fused multiply-adds, every instruction set rounds alike. Without errno and traps, square
# roots and comparisons vectorise; neither changes a result.
set(host_flags -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd
               -fno-semantic-interposition)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")
if(GRADSHARD_SANITIZE)
  set(sanitize -fsanitize=${GRADSHARD_SANITIZE} -fno-sanitize-recover=all
               -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitize}>")
  # Clang warns of each `omp simd` loop that the instrumentation keeps from vectorising.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-pass-failed>)
  add_link_options(${sanitize})
endif()
