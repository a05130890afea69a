# NVIDIA's library.

find_program(TILEMOE_NVCC nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)

# A card runs the code for its own generation's nearest chip at or below it: sm_86 takes 80, sm_103
# takes 100. So sm_89 needs code of its own to multiply fp8.
set(TILEMOE_DEFAULT_CUDA_ARCHS 80 89 90a 100 120)

set(TILEMOE_CUDA_CHIP "([89][0-9]|[1-9][0-9][0-9])")  # Those that the kernels run on.
set(TILEMOE_CUDA_CARDS ${TILEMOE_CARDS})
list(FILTER TILEMOE_CUDA_CARDS INCLUDE REGEX "^sm_${TILEMOE_CUDA_CHIP}$")
list(TRANSFORM TILEMOE_CUDA_CARDS REPLACE "^sm_" "")
list(TRANSFORM TILEMOE_CUDA_CARDS REPLACE "^90$" "90a")

function(tilemoe_nvcc_knows arch result)
  execute_process(COMMAND ${TILEMOE_NVCC} -arch=sm_${arch} --dryrun -x cu -c /dev/null
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  string(COMPARE EQUAL "${failed}" 0 known)
  if(NOT arch MATCHES "^${TILEMOE_CUDA_CHIP}[af]?$")
    set(known OFF)
  endif()
  set(${result} ${known} PARENT_SCOPE)
endfunction()

# The flags for machine code of each architecture, and for the PTX that a card with none compiles
# as it loads: that of the oldest, and of the newest that is not tied to one chip as 90a is.
function(tilemoe_gencode_flags out archs)
  list(SORT archs COMPARE NATURAL)
  list(TRANSFORM archs REPLACE "^.+$" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE flags)
  list(FILTER archs INCLUDE REGEX "^[0-9]+$")
  if(archs)
    list(GET archs 0 -1 ends)
    list(REMOVE_DUPLICATES ends)
    list(TRANSFORM ends REPLACE "^.+$" "-gencode=arch=compute_\\0,code=compute_\\0")
    list(APPEND flags ${ends})
  endif()
  set(${out} ${flags} PARENT_SCOPE)
endfunction()

function(tilemoe_add_cuda target)
  if(NOT TILEMOE_NVCC)
    message(FATAL_ERROR "nvcc was not found; set CUDA_HOME")
  endif()
  file(REAL_PATH ${TILEMOE_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH bin)
  find_path(TILEMOE_CUDA_INCLUDE_DIR cuda_runtime.h HINTS ${bin}/../include REQUIRED)
  # Static, so that the library loads on a machine that has no CUDA.
  find_library(TILEMOE_CUDART cudart_static HINTS ${bin}/../lib64 ${bin}/../lib REQUIRED)
  tilemoe_choose_archs(archs "${TILEMOE_CUDA_ARCHS}" "${TILEMOE_CUDA_CARDS}"
                       "${TILEMOE_DEFAULT_CUDA_ARCHS}" tilemoe_nvcc_knows)

  set(compile ${TILEMOE_NVCC} -x cu --expt-relaxed-constexpr -Xcompiler=-fPIC,-fvisibility=hidden
      -Xptxas=-warn-spills,-warn-lmem-usage -Xfatbin=-compress-all)
  if(TILEMOE_WERROR)
    list(APPEND compile -Werror=all-warnings)
    set(strict WRAPPER sh ${PROJECT_SOURCE_DIR}/scripts/refuse_serialised_wgmma.sh)
  endif()
  set(objects)
  if(90a IN_LIST archs)
    set(sm90_kernels ${TILEMOE_KERNELS})
    list(FILTER sm90_kernels INCLUDE REGEX ${TILEMOE_SM90_SOURCE})
    tilemoe_gencode_flags(gencode 90a)
    tilemoe_compile_kernels(${target} objects SOURCES ${sm90_kernels} ${strict} COMMAND ${compile} ${gencode})
  else()
    list(APPEND compile -DTILEMOE_WITHOUT_SM_90A)
  endif()
  tilemoe_gencode_flags(gencode "${archs}")
  set(node_switch ${PROJECT_SOURCE_DIR}/op_kernel/platform/nvidia/node_switch.cu)
  tilemoe_compile_kernels(${target} objects SOURCES ${TILEMOE_PORTABLE_KERNELS} ${node_switch}
                          COMMAND ${compile} ${gencode})

  tilemoe_add_gpu_library(${target} "${objects}" "${archs}")
  target_include_directories(${target} SYSTEM PRIVATE ${TILEMOE_CUDA_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE ${TILEMOE_CUDART} Threads::Threads rt ${CMAKE_DL_LIBS})
endfunction()
