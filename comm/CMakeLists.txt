gradshard_layer(comm USES core LIBRARY gradshard SOURCES
  gpu_choice.cpp
  in_process_transport.cpp
  job_transport.cpp
  log.cpp
  messenger.cpp
  polling.cpp
  tcp/address.cpp
  tcp/local_address.cpp
  tcp/socket.cpp
  tcp/socket_mesh.cpp
  tcp/socket_transport.cpp
  tcp/tcp_transport.cpp
  tcp/tokens.cpp
  tcp/transport_socket.cpp)
target_include_directories(gradshard PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

if(GRADSHARD_HAS_NCCL)
  target_sources(gradshard_comm PRIVATE nccl/nccl_communicator.cpp nccl/nccl_transport.cpp)
  target_include_directories(gradshard_comm SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(gradshard_comm PRIVATE CUDA::cudart_static)
  target_link_libraries(gradshard PRIVATE CUDA::cudart_static)
  # The run path lets the library beside that header be loaded on first use.
  find_file(NCCL_LIBRARY libnccl.so.2 HINTS ${NCCL_INCLUDE_DIR}/../lib NO_DEFAULT_PATH)
  if(NCCL_LIBRARY)
    cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_directory)
    target_link_directories(gradshard PUBLIC ${nccl_directory})
  endif()
else()
  target_sources(gradshard_comm PRIVATE nccl/nccl_stub.cpp)
endif()

if(GRADSHARD_HAS_MPI)
  gradshard_objects(gradshard_comm_mpi gradshard_mpi comm mpi/mpi_runtime.cpp mpi/mpi_transport.cpp)
  target_link_libraries(gradshard_comm_mpi PRIVATE MPI::MPI_CXX)
endif()
