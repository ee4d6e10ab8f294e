find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS context)

add_executable(simulation_tests
  deployment.cpp
  environment/disk.cpp
  environment/fiber.cpp
  environment/libc.cpp
  environment/network.cpp
  environment/replacements.cpp
  environment/scheduler.cpp
  environment/trace.cpp
  fault_injector.cpp
  simulation.cpp
  simulation_test.cpp
  workload/checkpoints.cpp
  workload/clients.cpp
  workload/job_model.cpp
  workload/reference.cpp
  workload/scenario.cpp
  workload/shard.cpp
  workload/tables.cpp)
set_target_properties(simulation_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(simulation_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(simulation_tests PRIVATE
  gradshard::gradshard Boost::context fmt::fmt GTest::gtest_main)
gtest_discover_tests(simulation_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
