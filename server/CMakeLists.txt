# Each directory can include the directories that it USES, and all that those can.
gradshard_layer(server/protocol USES comm LIBRARY gradshard SOURCES
  encoding.cpp
  handshake.cpp
  operation.cpp
  reply.cpp
  request.cpp
  request_reader.cpp
  service_checks.cpp
  shard_state.cpp
  table_checks.cpp
  table_spec.cpp)
gradshard_layer(server/storage USES server/protocol LIBRARY gradshard SOURCES
  expiry_tree.cpp
  key_index.cpp
  lazy_moments.cpp
  memory_budget.cpp
  memory_row_store.cpp
  optimizer_state.cpp
  row_initializer.cpp
  shard_table.cpp
  written_pages.cpp)
gradshard_layer(server/engine USES server/storage LIBRARY gradshard SOURCES
  capacity_tracker.cpp
  combined_batch.cpp
  gradient_norm.cpp
  pending_keys.cpp
  requests.cpp
  scratch_reservation.cpp
  shard_engine.cpp
  table_inspection.cpp)
gradshard_layer(server/checkpoint USES server/engine LIBRARY gradshard SOURCES
  checkpoint_directory.cpp
  checkpoint_path_resolver.cpp
  checkpoint_request.cpp
  dense_state.cpp
  load_capacity.cpp
  load_task.cpp
  manifest.cpp
  pending_checkpoint.cpp
  save_task.cpp
  shard_file.cpp
  validation_cache.cpp)
gradshard_layer(server/lockstep USES server/checkpoint LIBRARY gradshard SOURCES
  lockstep_server.cpp
  round_executor.cpp
  round_receiver.cpp)
gradshard_layer(server/transactions USES server/engine LIBRARY gradshard SOURCES
  job_history.cpp
  transaction_scheduler.cpp)
gradshard_layer(server/durability USES server/checkpoint server/transactions LIBRARY gradshard SOURCES
  checkpoint_transaction.cpp
  data_directory.cpp
  durable_shard.cpp
  log_version_1.cpp
  shard_metrics.cpp
  write_ahead_log.cpp)
gradshard_layer(server/sessions USES server/durability LIBRARY gradshard SOURCES
  admission_control.cpp
  dispatcher.cpp
  membership.cpp
  rank_session_server.cpp
  session.cpp)
gradshard_layer(server/service USES server/sessions LIBRARY gradshard SOURCES
  blocking_client.cpp
  connection.cpp
  http.cpp
  metrics.cpp
  service.cpp)
gradshard_layer(server/cli USES server/service)

function(gradshard_program target name library)
  add_executable(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name})
  target_compile_definitions(${target} PRIVATE GRADSHARD_VERSION="${PROJECT_VERSION}")
  target_link_libraries(${target} PRIVATE ${library} gradshard::layer::server::cli
                        Boost::headers CLI11::CLI11 fmt::fmt)
  install(TARGETS ${target} COMPONENT runtime)
endfunction()

gradshard_program(gradshard_cli gradshard gradshard
  cli/estimate.cpp
  cli/export.cpp
  cli/import.cpp
  cli/inspect.cpp
  cli/main.cpp
  cli/matrix_file.cpp
  cli/scattered_row_writer.cpp
  cli/serve.cpp
  cli/status.cpp
  cli/terminal.cpp
  cli/word_vector_file.cpp)
if(GRADSHARD_HAS_MPI)
  gradshard_program(gradshard_doctor gradshard-doctor gradshard_mpi cli/doctor.cpp)
  add_dependencies(gradshard_cli gradshard_doctor)
endif()
