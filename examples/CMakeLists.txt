find_package(ZLIB REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

add_executable(quickstart quickstart.cpp)
target_link_libraries(quickstart PRIVATE gradshard::mpi)

add_library(example_support STATIC job_records.cpp)
target_link_libraries(example_support PUBLIC
  gradshard::mpi gradshard_input CLI11::CLI11 fmt::fmt ZLIB::ZLIB)

add_executable(word2vec
  word2vec/batch_generator.cpp
  word2vec/checkpoint_manager.cpp
  word2vec/corpus.cpp
  word2vec/gradients_cpu.cpp
  word2vec/main.cpp
  word2vec/progress_reporter.cpp
  word2vec/trainer.cpp
  word2vec/unicode.cpp
  word2vec/word_vectors.cpp)
target_link_libraries(word2vec PRIVATE example_support Boost::headers TBB::tbb ${UTF8PROC_LIBRARY})
# SIMD vectors are passed only between inlined functions.
set_source_files_properties(word2vec/gradients_cpu.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
if(GRADSHARD_HAS_CUDA)
  target_sources(word2vec PRIVATE word2vec/gradients_cuda.cu)
else()
  target_sources(word2vec PRIVATE word2vec/gradients_cuda_stub.cpp)
endif()

add_executable(ctr
  ctr/batch.cpp
  ctr/column_layout.cpp
  ctr/criteo_dataset.cpp
  ctr/csv_reader.cpp
  ctr/factorization_machine.cpp
  ctr/main.cpp
  ctr/metrics.cpp
  ctr/synthetic_dataset.cpp
  ctr/training.cpp)
target_link_libraries(ctr PRIVATE example_support ${CSV_LIBRARY})
