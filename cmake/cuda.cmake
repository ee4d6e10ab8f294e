# Finds the CUDA toolkit and NCCL's header, and sets GRADSHARD_HAS_CUDA and GRADSHARD_HAS_NCCL.

set(min_cuda_version 12.1)  # For kernel arguments over 4 KiB.
set(GRADSHARD_HAS_CUDA ${GRADSHARD_CUDA})
set(GRADSHARD_HAS_NCCL OFF)
if(GRADSHARD_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  find_package(CUDAToolkit ${min_cuda_version} QUIET)
  if(NOT CMAKE_CUDA_COMPILER OR NOT CUDAToolkit_FOUND)
    message(NOTICE "gradshard: building without CUDA, as no working nvcc of CUDA "
                   "${min_cuda_version} or later was found")
    set(GRADSHARD_HAS_CUDA OFF)
  else()
    set(GRADSHARD_HAS_CUDA ON)
  endif()
endif()
if(NOT GRADSHARD_HAS_CUDA)
  return()
endif()

find_package(CUDAToolkit ${min_cuda_version} REQUIRED)
# Machine code from Turing to Blackwell, because compiling PTX needs a driver as new as the toolkit.
# The PTX serves later GPUs.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(architectures 75 80-real 90-real)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPU architectures to compile for")
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
message(NOTICE "gradshard: CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")

# NCCL is loaded at run time, so the build needs only its header.
if(GRADSHARD_NCCL)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
            PATH_SUFFIXES include)
  if(NCCL_INCLUDE_DIR)
    set(GRADSHARD_HAS_NCCL ON)
    file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h nccl_version REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
    list(TRANSFORM nccl_version REPLACE "[^0-9]" "")
    list(JOIN nccl_version . nccl_version)
    message(NOTICE "gradshard: NCCL ${nccl_version} from ${NCCL_INCLUDE_DIR}/nccl.h")
  else()
    set(severity FATAL_ERROR)
    if(GRADSHARD_NCCL STREQUAL "AUTO")
      set(severity WARNING)
    endif()
    message(${severity} "nccl.h was not found, so ranks cannot exchange GPU rows over NCCL. Install "
                        "libnccl-dev, set NCCL_ROOT, or pass -DGRADSHARD_NCCL=OFF.")
  endif()
endif()
