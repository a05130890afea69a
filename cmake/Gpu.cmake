# What NVIDIA's and AMD's builds share. The vendor's compiler builds the kernels and the host
# compiler the rest. CMake's own CUDA and HIP languages are not used: they give a source one language
# in a directory, and HIP's needs a packaged ROCm.

# Compiles kernels, and appends their objects to the list that `out` names.
# tilemoe_compile_kernels(target out SOURCES source... COMMAND compiler flag...)
function(tilemoe_compile_kernels target out)
  cmake_parse_arguments(arg "" "" "SOURCES;COMMAND;WRAPPER" ${ARGN})
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${target})
  foreach(source IN LISTS arg_SOURCES)
    cmake_path(GET source STEM name)
    # Sources of one name may lie in several folders.
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(MD5 hash ${path})
    string(SUBSTRING ${hash} 0 6 hash)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${target}/${name}.${hash}.o)
    tilemoe_include_flags(includes ${source})
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${arg_WRAPPER} ${CMAKE_CXX_COMPILER_LAUNCHER} ${arg_COMMAND} -std=c++20 -O3 ${includes}
              -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMENT "Building ${path} for ${target}")
    list(APPEND ${out} ${object})
  endforeach()
  set(${out} ${${out}} PARENT_SCOPE)
endfunction()

# Links a platform's objects with the GPU backend, which names `archs` to a card that they do not fit.
function(tilemoe_add_gpu_library target objects archs)
  add_library(${target} MODULE ${objects} ${PROJECT_SOURCE_DIR}/op_kernel/platform/gpu_backend.cpp)
  list(JOIN archs "," archs)
  target_compile_definitions(${target} PRIVATE TILEMOE_ARCHS="${archs}")
  set_target_properties(${target} PROPERTIES TILEMOE_ARCHS ${archs})
endfunction()

# Sets `out` to the architectures to build: `setting` if that is a list of them. For auto they are
# `cards`, if the function `knows(arch result)` says that the compiler has them all, and otherwise
# those of `defaults` that it has. A listed one that it lacks is an error.
function(tilemoe_choose_archs out setting cards defaults knows)
  if(NOT setting STREQUAL "auto")
    foreach(arch IN LISTS setting)
      cmake_language(CALL ${knows} ${arch} has_it)
      if(NOT has_it)
        list(JOIN defaults "," defaults)
        message(FATAL_ERROR "Cannot build for '${arch}': the GPU compiler lacks it, or the kernels do "
                            "not run on it. Architectures are written as in ${defaults}")
      endif()
    endforeach()
    set(${out} ${setting} PARENT_SCOPE)
    return()
  endif()
  foreach(candidates IN ITEMS cards defaults)
    set(known)
    foreach(arch IN LISTS ${candidates})
      cmake_language(CALL ${knows} ${arch} has_it)
      if(has_it)
        list(APPEND known ${arch})
      endif()
    endforeach()
    if(known AND known STREQUAL cards)
      break()
    endif()
  endforeach()
  if(NOT known)
    message(FATAL_ERROR "The GPU compiler has none of the architectures ${defaults}")
  endif()
  set(${out} ${known} PARENT_SCOPE)
endfunction()

set(TILEMOE_PORTABLE_KERNELS ${TILEMOE_KERNELS})
list(FILTER TILEMOE_PORTABLE_KERNELS EXCLUDE REGEX ${TILEMOE_SM90_SOURCE})

include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Rocm.cmake)
