# Ops come from this tree and from each folder of TILEMOE_OPS_DIRS. No list names them.

foreach(folder IN LISTS TILEMOE_OPS_DIRS)
  file(GLOB found ${folder}/op_host/defs/*.yaml)
  if(NOT IS_ABSOLUTE ${folder} OR NOT found)
    message(FATAL_ERROR "A folder of ops must be an absolute path that holds op_host/defs/<op>.yaml, "
                        "but '${folder}' is not")
  endif()
endforeach()

# Only a folder's own sources see its headers, so adding one recompiles nothing else.
function(tilemoe_find_op_files out pattern)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${pattern})
  foreach(folder IN LISTS TILEMOE_OPS_DIRS)
    file(GLOB_RECURSE found CONFIGURE_DEPENDS ${folder}/${pattern})
    set_property(SOURCE ${found} PROPERTY INCLUDE_DIRECTORIES ${folder})
    list(APPEND files ${found})
  endforeach()
  set(${out} ${files} PARENT_SCOPE)
endfunction()

# Kernels in a folder sm90 use Hopper's own instructions, and no other chip's build compiles them.
set(TILEMOE_SM90_SOURCE "/sm90/[^/]+\\.hip$")

# Parsing the standard headers is most of a small source's time. With TILEMOE_UNITY, this tree's
# sources in `list` become one for each family's folder, with its subfolders. CMake's UNITY_BUILD
# would not reach the GPU compilers.
function(tilemoe_unite list)
  if(NOT TILEMOE_UNITY)
    return()
  endif()
  set(sources)
  set(units)
  foreach(source IN LISTS ${list})
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE relative)
    if(NOT source MATCHES ${TILEMOE_SM90_SOURCE}
       AND relative MATCHES "^((op_kernel|tiling)/[a-z_]+)/[a-z0-9_/]+(\\.[a-z]+)$")
      set(unit ${CMAKE_MATCH_1}${CMAKE_MATCH_3})
      list(APPEND units ${unit})
      string(APPEND text_${unit} "#include \"${relative}\"\n")
    else()
      list(APPEND sources ${source})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/unity/${unit} CONTENT "${text_${unit}}")
    list(APPEND sources ${PROJECT_BINARY_DIR}/unity/${unit})
  endforeach()
  set(${list} ${sources} PARENT_SCOPE)
endfunction()

# The same include path, for a compiler that CMake does not drive.
function(tilemoe_include_flags out source)
  get_property(flags SOURCE ${source} PROPERTY INCLUDE_DIRECTORIES)
  list(APPEND flags ${PROJECT_SOURCE_DIR} ${TILEMOE_GENERATED})
  list(TRANSFORM flags PREPEND -I)
  set(${out} ${flags} PARENT_SCOPE)
endfunction()
