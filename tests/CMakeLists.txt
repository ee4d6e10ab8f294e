find_package(GTest 1.12 CONFIG REQUIRED)
include(GoogleTest)

add_library(test_programs STATIC support/processes.cpp support/programs.cpp)
target_include_directories(test_programs PUBLIC ${PROJECT_SOURCE_DIR})
add_dependencies(test_programs gradshard_cli)

# Tests spend their time in the library, and -Og halves their compile time.
add_library(test_support OBJECT
  main.cpp
  support/checkpoint_fixture.cpp
  support/cluster_fixture.cpp
  support/device_fixture.cpp
  support/reference_table.cpp
  support/service_fixture.cpp
  support/sparse_fixture.cpp)
target_compile_options(test_support PUBLIC -Og -Wno-dangling-else)
target_link_libraries(test_support PUBLIC gradshard::mpi fmt::fmt GTest::gmock test_programs)
target_compile_definitions(test_support PUBLIC GRADSHARD_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_executable(failing_job worker/failing_job.cpp)
target_include_directories(failing_job PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(failing_job PRIVATE gradshard::mpi)

add_executable(chaos_worker server/service/chaos_worker.cpp)
target_include_directories(chaos_worker PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(chaos_worker PRIVATE gradshard::gradshard)

add_executable(gradshard_tests
  comm/gpu_choice_test.cpp
  comm/grouped_rounds_test.cpp
  comm/nccl_fallback_test.cpp
  comm/overlap_test.cpp
  comm/rendezvous_test.cpp
  compatibility/data_directory_test.cpp
  compatibility/scenarios.cpp
  compatibility/weight_digests_test.cpp
  core/compressed_tensor_test.cpp
  core/coo_arithmetic_test.cpp
  core/coo_tensor_test.cpp
  core/dense_operations_test.cpp
  core/memory_pool_test.cpp
  core/placement_test.cpp
  core/printing_test.cpp
  core/products_test.cpp
  core/ragged_tensor_test.cpp
  core/saving_test.cpp
  core/selected_rows_test.cpp
  core/tensor_test.cpp
  examples/ctr_test.cpp
  examples/examples_test.cpp
  examples/input_test.cpp
  server/cli_test.cpp
  server/corrupt_checkpoint_test.cpp
  server/key_index_test.cpp
  server/memory_budget_test.cpp
  server/optimizers_test.cpp
  server/row_store_test.cpp
  server/shard_engine_test.cpp
  server/tables_test.cpp
  server/service/administration_test.cpp
  server/service/admission_test.cpp
  server/service/capacity_test.cpp
  server/service/chaos_test.cpp
  server/service/durability_test.cpp
  server/service/jobs_test.cpp
  server/service/partition_test.cpp
  server/service/protocol_test.cpp
  server/service/restart_test.cpp
  server/service/save_and_load_test.cpp
  server/service/security_test.cpp
  worker/cancelled_step_test.cpp
  worker/checkpoint_test.cpp
  worker/consistency_test.cpp
  worker/dense_state_test.cpp
  worker/determinism_test.cpp
  worker/device_equivalence_test.cpp
  worker/features_test.cpp
  worker/fork_test.cpp
  worker/half_precision_test.cpp
  worker/hashed_table_test.cpp
  worker/invalid_input_test.cpp
  worker/lookup_test.cpp
  worker/pending_gradient_test.cpp
  worker/pooling_test.cpp
  worker/random_operations_test.cpp
  worker/rejected_load_test.cpp
  worker/rejected_step_test.cpp
  worker/step_test.cpp
  worker/table_state_test.cpp
  worker/timeout_test.cpp
  worker/traffic_test.cpp
  worker/unobserved_result_test.cpp)
if(GRADSHARD_HAS_CUDA)
  target_sources(gradshard_tests PRIVATE worker/cuda_streams_test.cpp)
  target_link_libraries(gradshard_tests PRIVATE CUDA::cudart_static)
endif()
add_dependencies(gradshard_tests chaos_worker ctr failing_job quickstart word2vec)
add_executable(memory_tests worker/memory_test.cpp)
set(cluster_programs gradshard_tests memory_tests)

add_executable(gpu_job comm/gpu_job.cpp)
target_link_libraries(gpu_job PRIVATE gradshard::mpi)
add_library(fake_nccl MODULE comm/fake_nccl.cpp)
set_target_properties(fake_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set_target_properties(gpu_job PROPERTIES BUILD_RPATH "$ORIGIN;${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_dependencies(gradshard_tests fake_nccl gpu_job)

if(GRADSHARD_HAS_CUDA)
  add_executable(cuda_call_tests worker/cuda_call_counter.cpp worker/cuda_call_test.cpp)
  set(wrapped_functions
    __cudaLaunchKernel cudaDeviceSynchronize cudaEventCreateWithFlags cudaEventDestroy
    cudaEventQuery cudaEventSynchronize cudaFree cudaFreeHost cudaLaunchKernel cudaLaunchKernelExC
    cudaMalloc cudaMallocHost cudaMemcpyAsync cudaMemsetAsync cudaPointerGetAttributes cudaSetDevice
    cudaStreamDestroy cudaStreamQuery cudaStreamSynchronize cudaStreamWaitEvent dlopen dlsym)
  list(TRANSFORM wrapped_functions PREPEND LINKER:--wrap=)
  target_link_options(cuda_call_tests PRIVATE ${wrapped_functions})
  target_link_libraries(cuda_call_tests PRIVATE CUDA::cudart_static)
  list(APPEND cluster_programs cuda_call_tests)
endif()

set(all_skipped "\\[  PASSED  \\] 0 tests.[\n]\\[  SKIPPED")

# The GPU tests that take too long on a simulator for CI. They get the label `slow`.
set(slow_tests
  threads/ClusterMemory.SteadyStateStepDoesNotAllocate FailingRank.*
  Merge.IsExactWhereASequentialFloatSumSaturates Word2vec.*)
list(TRANSFORM slow_tests APPEND /cuda)
list(JOIN slow_tests : slow_filter)

# Each test is a CTest entry, except the `mpi`, `service` and `sockets` instances, which run in groups.
foreach(program ${cluster_programs})
  target_link_libraries(${program} PRIVATE test_support)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                       TEST_FILTER -mpi/*:service/*:sockets/*:${slow_filter} PROPERTIES TIMEOUT 600)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                       TEST_FILTER ${slow_filter} PROPERTIES TIMEOUT 600 LABELS slow)
endforeach()

# A group fails if its filter matches no test.
set(group_properties
  TIMEOUT 600 FAIL_REGULAR_EXPRESSION "Running 0 tests" SKIP_REGULAR_EXPRESSION "${all_skipped}")

function(add_mpirun_test name program rank_count filter)
  add_test(NAME mpirun.${name}
           COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe -np ${rank_count}
                   $<TARGET_FILE:${program}> --gtest_color=no --gtest_filter=${filter})
  set_tests_properties(mpirun.${name} PROPERTIES ${group_properties} PROCESSORS 2 ${ARGN})
endfunction()

foreach(program gradshard_tests memory_tests)
  add_mpirun_test(${program}/cpu ${program} 6 mpi/*/cpu)
  add_mpirun_test(${program}/cuda ${program} 6 mpi/*/cuda:-mpi/ClusterNccl* LABELS slow)
endforeach()
add_mpirun_test(nccl/cuda gradshard_tests 3 mpi/ClusterNccl*)
if(GRADSHARD_HAS_CUDA)
  add_mpirun_test(cuda_call_tests/cuda cuda_call_tests 3 mpi/*)
endif()

foreach(device cpu cuda)
  foreach(transport service sockets)
    add_test(NAME ${transport}.gradshard_tests/${device}
             COMMAND gradshard_tests --gtest_color=no --gtest_filter=${transport}/*/${device})
    set_tests_properties(${transport}.gradshard_tests/${device} PROPERTIES ${group_properties})
  endforeach()
endforeach()
set_tests_properties(service.gradshard_tests/cuda sockets.gradshard_tests/cuda PROPERTIES LABELS slow)

add_executable(crash_tests server/crash_test.cpp server/fault_injection_disk.cpp server/service/crash_test.cpp)
target_link_libraries(crash_tests PRIVATE test_support)
gtest_discover_tests(crash_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)

add_subdirectory(simulation)

# With the include path of `target`, the compiler must not find `header`.
function(add_layer_test target header)
  add_test(NAME layers.${target}_cannot_include_${header} COMMAND_EXPAND_LISTS
           COMMAND ${CMAKE_CXX_COMPILER} -E -x c++ -include ${header} /dev/null -o /dev/null
                   "-I$<JOIN:$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>,;-I>")
  set_tests_properties(layers.${target}_cannot_include_${header} PROPERTIES
    PASS_REGULAR_EXPRESSION "${header}(: No such file|' file not found)")
  if(NOT EXISTS ${PROJECT_SOURCE_DIR}/${header})
    message(FATAL_ERROR "add_layer_test: ${header} does not exist")
  endif()
endfunction()
add_layer_test(gradshard_core comm/messenger.h)
add_layer_test(gradshard_comm server/protocol/request.h)
add_layer_test(gradshard_server_protocol server/engine/shard_engine.h)
add_layer_test(gradshard_server_engine server/durability/write_ahead_log.h)
add_layer_test(gradshard_server_service worker/client/catalog.h)
add_layer_test(gradshard_worker_client worker/training/planner.h)

if(NOT GRADSHARD_SANITIZE)
  add_test(NAME installed_package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/run ${PROJECT_BINARY_DIR})
endif()

add_executable(bench_calls bench/calls.cpp)
target_link_libraries(bench_calls PRIVATE gradshard::gradshard fmt::fmt)
add_executable(bench_gpu_bytes bench/gpu_bytes.cpp)
target_link_libraries(bench_gpu_bytes PRIVATE gradshard::gradshard fmt::fmt)
add_executable(bench_stages bench/stages.cpp)
target_include_directories(bench_stages PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(bench_stages PRIVATE gradshard::gradshard fmt::fmt)
add_executable(bench_checkpoints bench/checkpoints.cpp)
target_link_libraries(bench_checkpoints PRIVATE gradshard::gradshard fmt::fmt)
add_executable(bench_service bench/service.cpp)
target_link_libraries(bench_service PRIVATE gradshard::gradshard fmt::fmt test_programs)

# Every build compiles the fuzz target. Only scripts/fuzz links it, with Clang.
add_library(fuzzed_readers OBJECT fuzz/readers.cpp fuzz/seeds.cpp)
target_link_libraries(fuzzed_readers PUBLIC gradshard::gradshard fmt::fmt)
target_include_directories(fuzzed_readers PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(fuzzed_readers PRIVATE GRADSHARD_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
if(GRADSHARD_SANITIZE MATCHES fuzzer)
  add_executable(fuzz_readers support/programs.cpp)
  target_include_directories(fuzz_readers PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(fuzz_readers PRIVATE fuzzed_readers -fsanitize=fuzzer)
  target_compile_options(test_support PUBLIC -fno-sanitize=fuzzer-no-link)
endif()
