# Only programs link this, so that the installed libraries do not depend on libarchive.
find_package(LibArchive REQUIRED)
find_package(ZLIB REQUIRED)

gradshard_layer(input)
add_library(gradshard_input STATIC input_file.cpp line_reader.cpp)
target_link_libraries(gradshard_input
  PUBLIC gradshard::layer::input
  PRIVATE fmt::fmt LibArchive::LibArchive ZLIB::ZLIB)
