// What nvcc declares for device code. Clang cannot read the headers of recent CUDA versions, and
// needs only this to check op_kernel/platform/nvidia.
#pragma once

#include <__clang_cuda_builtin_vars.h>

#include <cstddef>
#include <type_traits>

#define __CUDA_RUNTIME_H__
#define __CUDACC__
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))

__device__ void* memcpy(void* to, const void* from, size_t bytes);
__device__ float fabsf(float value);
__device__ float fmaf(float a, float b, float c);
__device__ float fmaxf(float a, float b);
__device__ float fminf(float a, float b);
__device__ float rintf(float value);
__device__ int __popc(unsigned bits);
__device__ int __ffs(int bits);
__device__ int __float2int_rn(float value);
__device__ int __syncthreads_and(int predicate);
__device__ void __syncwarp();
__device__ unsigned __ballot_sync(unsigned lanes, int predicate);
__device__ unsigned __shfl_sync(unsigned lanes, unsigned value, int from);
__device__ unsigned __match_any_sync(unsigned lanes, int value);
__device__ unsigned __reduce_max_sync(unsigned lanes, unsigned value);
__device__ __attribute__((const)) unsigned __isGlobal(const void* pointer);
__device__ size_t __cvta_generic_to_global(const void* pointer);
__device__ size_t __cvta_generic_to_shared(const void* pointer);
__device__ unsigned atomicInc(unsigned* at, unsigned limit);
template <class T>
__device__ T atomicAdd(T* at, std::type_identity_t<T> value);
template <class T>
__device__ T atomicOr(T* at, std::type_identity_t<T> value);
template <class T>
__device__ T atomicExch(T* at, std::type_identity_t<T> value);
