cmake_minimum_required(VERSION 3.22)
project(tilemoe_mpi_example LANGUAGES C)

find_package(tilemoe 0.1 REQUIRED)
find_package(MPI REQUIRED)

add_library(setup OBJECT setup.c transport.c)
target_compile_features(setup PUBLIC c_std_11)
target_link_libraries(setup PUBLIC tilemoe::tilemoe MPI::MPI_C)

foreach(example exchange layer)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE setup m)
endforeach()
