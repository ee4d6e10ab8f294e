# Each directory can include the directories that it USES, and all that those can.
gradshard_layer(worker/include)
target_include_directories(gradshard_worker_include_headers INTERFACE include)
gradshard_layer(worker/client USES worker/include server/lockstep server/sessions LIBRARY gradshard SOURCES
  client.cpp
  job_membership.cpp
  local_client.cpp
  lockstep_client.cpp
  node.cpp
  pending_call.cpp
  progress_thread.cpp
  rejected_steps.cpp
  request_queue.cpp
  round_client.cpp
  session_client.cpp
  shard_connection.cpp
  skipped_row_reporter.cpp)
gradshard_layer(worker/training USES worker/client LIBRARY gradshard SOURCES
  assign.cpp
  features.cpp
  gpu_step_monitor.cpp
  input_checks.cpp
  lookup_executor.cpp
  pending_gradients.cpp
  planner.cpp
  pooling.cpp
  step_buffer.cpp
  step_executor.cpp
  table_state.cpp)
gradshard_layer(worker/checkpoint USES worker/training LIBRARY gradshard SOURCES
  checkpointer.cpp
  collective.cpp
  load_targets.cpp)
gradshard_layer(worker/api USES worker/checkpoint LIBRARY gradshard SOURCES
  cluster.cpp
  features.cpp
  job_node.cpp
  process_check.cpp
  rendezvous.cpp
  table.cpp
  table_state.cpp
  worker.cpp)
target_include_directories(gradshard PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
if(GRADSHARD_HAS_MPI)
  gradshard_objects(gradshard_worker_mpi gradshard_mpi worker/api api/mpi.cpp)
  target_link_libraries(gradshard_worker_mpi PRIVATE MPI::MPI_CXX)
endif()
