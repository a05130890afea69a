add_library(tilemoe_definition OBJECT definition/definition.cpp definition/expression.cpp definition/gradient.cpp)
target_include_directories(tilemoe_definition PUBLIC include)
target_link_libraries(tilemoe_definition PUBLIC dep_yaml)

add_executable(tilemoe_opgen definition/opgen.cpp)
target_link_libraries(tilemoe_opgen PRIVATE tilemoe_definition)

tilemoe_find_op_files(yaml_files op_host/defs/*.yaml)
# The files in defs/common define no op. Definitions include them.
set(definitions ${yaml_files})
list(FILTER definitions EXCLUDE REGEX "/op_host/defs/common/[^/]+$")
set(TILEMOE_DEFINITIONS ${definitions} PARENT_SCOPE)
set(generated ${TILEMOE_GENERATED}/ops.cpp ${TILEMOE_GENERATED}/tilemoe/ops.h ${TILEMOE_GENERATED}/collectives.h)
foreach(definition IN LISTS definitions)
  cmake_path(GET definition STEM op)
  list(APPEND generated ${TILEMOE_GENERATED}/generated/${op}.h)
endforeach()
add_custom_command(
  OUTPUT ${generated}
  COMMAND tilemoe_opgen ${TILEMOE_GENERATED} ${definitions}
  DEPENDS tilemoe_opgen ${yaml_files}
  COMMENT "Checking the op definitions")
add_custom_target(tilemoe_generated DEPENDS ${generated})

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp api/*.cpp exchange/*.cpp exchange/internode/*.cpp)
tilemoe_find_op_files(tiling_sources tiling/*.cpp)
tilemoe_unite(tiling_sources)
add_library(tilemoe_objects OBJECT ${host_sources} ${tiling_sources} definition/describe.cpp ${TILEMOE_GENERATED}/ops.cpp)
add_dependencies(tilemoe_objects tilemoe_generated)
target_compile_options(tilemoe_objects PRIVATE -fno-semantic-interposition)
target_link_libraries(tilemoe_objects PRIVATE tilemoe_definition dep_json)
set_source_files_properties(api/runtime.cpp PROPERTIES COMPILE_DEFINITIONS TILEMOE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(${tiling_sources} PROPERTIES COMPILE_OPTIONS "-include;tiling/fields.h")

function(tilemoe_add_host_library target)
  add_library(${target} SHARED ${ARGN})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  target_link_libraries(${target} PRIVATE tilemoe_objects tilemoe_definition Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

tilemoe_add_host_library(tilemoe)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(tilemoe PRIVATE LINKER:--version-script=${exports})
set_target_properties(tilemoe PROPERTIES SOVERSION 0 LINK_DEPENDS ${exports})

# The same with every symbol exported, for the unit tests.
tilemoe_add_host_library(tilemoe_internal EXCLUDE_FROM_ALL)
