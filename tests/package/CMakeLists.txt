# A downstream project, which uses gradshard only as an installed package.
cmake_minimum_required(VERSION 4.4)
project(trainer LANGUAGES CXX)

# The public headers require no more than C++20, although the library is built as C++23.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(gradshard 0.1 REQUIRED)

add_executable(sparse_types sparse_types.cpp)
target_link_libraries(sparse_types PRIVATE gradshard::core)
add_executable(local_training local_training.cpp)
target_link_libraries(local_training PRIVATE gradshard::gradshard)
add_executable(quickstart ../../examples/quickstart.cpp)
target_link_libraries(quickstart PRIVATE gradshard::mpi)
