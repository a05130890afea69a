# NVIDIA and AMD. The vendor's compiler builds the kernels and the host compiler the rest.
# CMake's own CUDA and HIP languages are not used: they give a source one language in a directory,
# and HIP's needs a packaged ROCm.

find_program(TILEMOE_NVCC nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)

# A ROCm install brings everything. Failing that, clang 19 serves with the system's HIP headers and
# the device libraries in TILEMOE_ROCM_DEVICE_LIBS.
set(TILEMOE_ROCM_DEVICE_LIBS "" CACHE PATH "The amdgcn/bitcode folder for a clang outside ROCm")
set(rocm_roots $ENV{ROCM_PATH} /opt/rocm)
find_program(TILEMOE_HIP_COMPILER NAMES amdclang++ clang++ PATHS ${rocm_roots}
             PATH_SUFFIXES bin llvm/bin lib/llvm/bin NO_DEFAULT_PATH)
if(TILEMOE_ROCM_DEVICE_LIBS)
  find_program(TILEMOE_HIP_COMPILER clang++-19)
endif()

# Compiles every kernel with the given command, and links them with the GPU backend.
function(tilemoe_add_gpu_library target)
  set(objects)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${target})
  foreach(source IN LISTS TILEMOE_KERNELS)
    cmake_path(GET source STEM name)
    # Sources of one name may lie in several folders.
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(MD5 hash ${path})
    string(SUBSTRING ${hash} 0 6 hash)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${target}/${name}.${hash}.o)
    tilemoe_include_flags(includes ${source})
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${ARGN} -std=c++20 -O3 ${includes}
              -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMENT "Building ${name}.hip for ${target}")
    list(APPEND objects ${object})
  endforeach()
  add_library(${target} MODULE ${objects} ${PROJECT_SOURCE_DIR}/op_kernel/platform/gpu_backend.cpp)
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

  set(flags -x cu --expt-relaxed-constexpr -Xcompiler=-fPIC,-fvisibility=hidden -Xptxas=-warn-spills,-warn-lmem-usage)
  if(TILEMOE_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()
  foreach(arch IN LISTS TILEMOE_CUDA_ARCHS)
    list(APPEND flags -gencode=arch=compute_${arch},code=sm_${arch})
  endforeach()
  if(NOT 90a IN_LIST TILEMOE_CUDA_ARCHS)
    list(APPEND flags -DTILEMOE_WITHOUT_SM_90A)
  endif()
  # Newer chips compile the first architecture's PTX when they load it.
  list(GET TILEMOE_CUDA_ARCHS 0 oldest)
  list(APPEND flags -gencode=arch=compute_${oldest},code=compute_${oldest})

  tilemoe_add_gpu_library(${target} ${TILEMOE_NVCC} ${flags})
  target_include_directories(${target} SYSTEM PRIVATE ${TILEMOE_CUDA_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE ${TILEMOE_CUDART} Threads::Threads rt ${CMAKE_DL_LIBS})
endfunction()

function(tilemoe_add_rocm target)
  if(NOT TILEMOE_HIP_COMPILER)
    message(FATAL_ERROR "No HIP compiler was found; set ROCM_PATH")
  endif()
  find_path(TILEMOE_HIP_INCLUDE_DIR hip/hip_runtime.h HINTS ${rocm_roots} PATH_SUFFIXES include REQUIRED)
  find_library(TILEMOE_HIP_RUNTIME amdhip64 HINTS ${rocm_roots} PATH_SUFFIXES lib REQUIRED)
  cmake_path(GET TILEMOE_HIP_INCLUDE_DIR PARENT_PATH root)

  set(flags -x hip --rocm-path=${root} -fPIC -fvisibility=hidden -Wall)
  # A call would need scratch memory, as would the copy that is made of an argument with many uses.
  list(APPEND flags -fgpu-inline-threshold=100000 -mllvm=-amdgpu-inline-max-bb=0
       -mllvm=-instcombine-max-copied-from-constant-users=10000)
  if(TILEMOE_WERROR)
    list(APPEND flags -Werror -Xarch_device -Wframe-larger-than=1)
  endif()
  if(TILEMOE_ROCM_DEVICE_LIBS)
    # ccache takes this flag as it is, so only a relative path lets two checkouts share objects.
    set(libraries ${TILEMOE_ROCM_DEVICE_LIBS})
    cmake_path(IS_PREFIX PROJECT_SOURCE_DIR ${libraries} in_checkout)
    if(in_checkout)
      cmake_path(RELATIVE_PATH libraries BASE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
    endif()
    list(APPEND flags --rocm-device-lib-path=${libraries})
  endif()
  list(TRANSFORM TILEMOE_ROCM_ARCHS PREPEND --offload-arch= OUTPUT_VARIABLE archs)

  tilemoe_add_gpu_library(${target} ${TILEMOE_HIP_COMPILER} ${flags} ${archs})
  target_compile_definitions(${target} PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(${target} SYSTEM PRIVATE ${TILEMOE_HIP_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE ${TILEMOE_HIP_RUNTIME})
  target_link_options(${target} PRIVATE LINKER:--no-undefined)
  # A runtime that PyTorch has already loaded is used in preference.
  cmake_path(GET TILEMOE_HIP_RUNTIME PARENT_PATH runtime_dir)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${runtime_dir})
endfunction()
