find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch 2.10 or later")
endif()

# Through the stable ABI, this one build serves every Python, and every PyTorch from 2.10 on.
function(tilemoe_add_torch_library target)
  add_library(${target} MODULE ${ARGN})
  target_compile_definitions(${target} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_include_directories(${target} SYSTEM PRIVATE ${torch_dir}/include)
  target_link_directories(${target} PRIVATE ${torch_dir}/lib)
  target_link_libraries(${target} PRIVATE tilemoe tilemoe_schema torch_cpu ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  install(TARGETS ${target} LIBRARY DESTINATION tilemoe/lib COMPONENT python)
endfunction()

tilemoe_add_torch_library(tilemoe_torch torch/binding.cpp)
tilemoe_add_torch_library(tilemoe_host_probe ${PROJECT_SOURCE_DIR}/benchmarks/host_probe.cpp)
add_library(tilemoe_schema OBJECT torch/schema.cpp)
target_include_directories(tilemoe_schema PRIVATE ${PROJECT_SOURCE_DIR}/op_host/include)
set_target_properties(tilemoe_schema PROPERTIES CXX_VISIBILITY_PRESET hidden)

install(DIRECTORY python/tilemoe/ DESTINATION tilemoe COMPONENT python PATTERN __pycache__ EXCLUDE)
install(FILES python/tilemoe_plugins.py DESTINATION . COMPONENT python)
if(NOT SKBUILD)
  # A wheel has its own metadata. This lets the engines find the plugins in a build tree too.
  file(READ ${PROJECT_SOURCE_DIR}/pyproject.toml project)
  string(REGEX MATCHALL "entry-points\\.[^\n]+\n[^\n]+\n" entries "${project}")
  string(REPLACE "entry-points." "[" entries "${entries}")
  string(REGEX REPLACE "[\";]" "" entries "${entries}")
  set(metadata ${CMAKE_CURRENT_BINARY_DIR}/tilemoe.egg-info)
  file(WRITE ${metadata}/entry_points.txt "${entries}")
  file(WRITE ${metadata}/PKG-INFO "Metadata-Version: 2.1\nName: tilemoe\nVersion: ${PROJECT_VERSION}\n")
  install(DIRECTORY ${metadata} DESTINATION . COMPONENT python)
endif()
install(DIRECTORY ${PROJECT_SOURCE_DIR}/benchmarks DESTINATION tilemoe COMPONENT python
        PATTERN __pycache__ EXCLUDE PATTERN *.cpp EXCLUDE)
