# AMD's library.

set(TILEMOE_ROCM_STAND_IN "" CACHE PATH "What ./build.sh amd-toolchain made, for a machine with no ROCm")
set(TILEMOE_ROCM_DEVICE_LIBS "" CACHE PATH "The amdgcn/bitcode folder, if clang does not find it")

# ROCm's wheels come before the system's, as a PyTorch beside them uses their runtime.
set(rocm_roots $ENV{ROCM_PATH})
if(NOT rocm_roots)
  find_program(Python_EXECUTABLE python3)
  execute_process(COMMAND ${Python_EXECUTABLE} -m rocm_sdk path --root
                  OUTPUT_VARIABLE rocm_roots OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
list(APPEND rocm_roots /opt/rocm ${TILEMOE_ROCM_STAND_IN})
find_program(TILEMOE_HIP_COMPILER NAMES amdclang++ clang++ NAMES_PER_DIR PATHS ${rocm_roots}
             PATH_SUFFIXES lib/llvm/bin llvm/bin bin NO_DEFAULT_PATH)
if(TILEMOE_ROCM_DEVICE_LIBS)
  find_program(TILEMOE_HIP_COMPILER clang++-19)
endif()

set(TILEMOE_DEFAULT_ROCM_ARCHS gfx90a gfx942 gfx950)

set(TILEMOE_ROCM_CHIP "gfx9(0a|[4-9].)")  # Those that the kernels run on.
set(TILEMOE_ROCM_CARDS ${TILEMOE_CARDS})
list(FILTER TILEMOE_ROCM_CARDS INCLUDE REGEX "^${TILEMOE_ROCM_CHIP}$")

function(tilemoe_clang_knows arch result)
  execute_process(COMMAND ${TILEMOE_HIP_COMPILER} --target=amdgcn-amd-amdhsa -mcpu=${arch} -nogpulib
                          -x c++ -E /dev/null
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  string(COMPARE EQUAL "${failed}" 0 known)
  if(NOT arch MATCHES "^${TILEMOE_ROCM_CHIP}(:|$)")
    set(known OFF)
  endif()
  set(${result} ${known} PARENT_SCOPE)
endfunction()

# ccache takes a path in one of clang's own flags as it is, so only a relative one lets two checkouts
# share objects.
function(tilemoe_relative_in_checkout out path)
  cmake_path(IS_PREFIX PROJECT_SOURCE_DIR ${path} in_checkout)
  if(in_checkout)
    cmake_path(RELATIVE_PATH path BASE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  endif()
  set(${out} ${path} PARENT_SCOPE)
endfunction()

function(tilemoe_add_rocm target)
  if(NOT TILEMOE_HIP_COMPILER)
    message(FATAL_ERROR "No HIP compiler was found; set ROCM_PATH, or install ROCm's wheels: rocm[devel]")
  endif()
  find_path(TILEMOE_HIP_INCLUDE_DIR hip/hip_runtime.h HINTS ${rocm_roots} PATH_SUFFIXES include REQUIRED)
  find_library(TILEMOE_HIP_RUNTIME amdhip64 HINTS ${rocm_roots} PATH_SUFFIXES lib REQUIRED)
  tilemoe_choose_archs(archs "${TILEMOE_ROCM_ARCHS}" "${TILEMOE_ROCM_CARDS}"
                       "${TILEMOE_DEFAULT_ROCM_ARCHS}" tilemoe_clang_knows)

  cmake_path(GET TILEMOE_HIP_INCLUDE_DIR PARENT_PATH root)
  tilemoe_relative_in_checkout(root ${root})
  set(compile ${TILEMOE_HIP_COMPILER} -x hip --rocm-path=${root} -fPIC -fvisibility=hidden -Wall)
  # Clang looks in ROCm's folder last, and so would take a distribution's older headers.
  if(NOT TILEMOE_HIP_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    list(APPEND compile -isystem ${root}/include)
  endif()
  # A call would need scratch memory, as would the copy that is made of an argument with many uses.
  list(APPEND compile -fgpu-inline-threshold=100000 -mllvm=-amdgpu-inline-max-bb=0
       -mllvm=-instcombine-max-copied-from-constant-users=10000)
  # The default allocator splits scalar registers' live ranges, and up to clang 22 then reserves
  # scratch memory for spills that it never makes.
  list(APPEND compile -Xarch_device -mllvm=-sgpr-regalloc=basic)
  # block::count() reads a hidden argument that earlier versions of the code object lack.
  list(APPEND compile -mcode-object-version=5)
  if(TILEMOE_WERROR)
    list(APPEND compile -Werror -Xarch_device -Wframe-larger-than=1)
  endif()
  if(TILEMOE_ROCM_DEVICE_LIBS)
    tilemoe_relative_in_checkout(libraries ${TILEMOE_ROCM_DEVICE_LIBS})
    list(APPEND compile --rocm-device-lib-path=${libraries})
  endif()
  list(TRANSFORM archs PREPEND --offload-arch= OUTPUT_VARIABLE offload)
  set(objects)
  tilemoe_compile_kernels(${target} objects SOURCES ${TILEMOE_PORTABLE_KERNELS} COMMAND ${compile} ${offload})

  tilemoe_add_gpu_library(${target} "${objects}" "${archs}")
  target_compile_definitions(${target} PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(${target} SYSTEM PRIVATE ${TILEMOE_HIP_INCLUDE_DIR})
  target_link_libraries(${target} PRIVATE ${TILEMOE_HIP_RUNTIME})
  target_link_options(${target} PRIVATE LINKER:--no-undefined)
  # A runtime that PyTorch has already loaded is used in preference.
  cmake_path(GET TILEMOE_HIP_RUNTIME PARENT_PATH runtime_dir)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${runtime_dir})

  # The core refuses to load this runtime beside another.
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${TILEMOE_HIP_RUNTIME} OUTPUT_VARIABLE headers)
  if(NOT headers MATCHES "SONAME +([^\n]+)")
    message(FATAL_ERROR "'${CMAKE_OBJDUMP} -p' shows no SONAME in ${TILEMOE_HIP_RUNTIME}")
  endif()
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/op_host/hip_runtime.cpp TARGET_DIRECTORY tilemoe
               PROPERTY COMPILE_DEFINITIONS TILEMOE_HIP_SONAME="${CMAKE_MATCH_1}")
endfunction()
