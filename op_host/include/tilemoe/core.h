/* Statuses, devices, tensors and executors. */
#ifndef TILEMOE_CORE_H_
#define TILEMOE_CORE_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TILEMOE_API extern "C" __attribute__((visibility("default")))
#else
#define TILEMOE_API
#endif

typedef enum {
  TILEMOE_SUCCESS = 0,
  TILEMOE_INVALID_ARGUMENT = 1,   /* Nothing was written. */
  TILEMOE_INVALID_DEFINITION = 2, /* An op's definition or kernel table is faulty. */
  TILEMOE_UNAVAILABLE = 3,        /* The platform or device is not there. */
  TILEMOE_RUNTIME_ERROR = 4,      /* The device runtime or the system failed. */
  TILEMOE_TIMEOUT = 5,            /* A rank did not come. The group is poisoned. */
  TILEMOE_MISMATCH = 6,           /* Ranks disagree. The group is poisoned. */
  TILEMOE_INVALID_DATA = 7,       /* An earlier call met bad data. The group goes on. */
  TILEMOE_INTERRUPTED = 8 /* The thread's interrupt check ended a wait. The group is poisoned. */
} tilemoeStatus;

/* The status and the message of this thread's latest failure. */
TILEMOE_API tilemoeStatus tilemoeLastStatus(void);
TILEMOE_API const char* tilemoeLastError(void);
TILEMOE_API const char* tilemoeVersion(void);

/* Devices */

typedef enum { TILEMOE_CPU = 0, TILEMOE_CUDA = 1, TILEMOE_ROCM = 2 } tilemoePlatform;

typedef struct {
  int32_t platform; /* A tilemoePlatform. */
  int32_t index;
} tilemoeDevice;

typedef struct {
  char name[128];
  int32_t arch; /* 90 for sm_90, 0x942 for gfx942, 0 for the CPU twin. */
  int32_t cores;
  int32_t wave;
  int32_t max_threads;  /* In a block. */
  int32_t shared_bytes; /* For a block. */
} tilemoeDeviceInfo;

/* Fails with the reason if the platform has no device. */
TILEMOE_API tilemoeStatus tilemoeGetDeviceCount(int32_t platform, int32_t* count);
TILEMOE_API tilemoeStatus tilemoeGetDeviceInfo(tilemoeDevice device, tilemoeDeviceInfo* info);

typedef struct {
  bool access;         /* Whether the device can address the peer's memory, as a group needs. */
  bool native_atomics; /* Whether the link carries atomics, which PCIe may not. */
} tilemoePeerInfo;

/* `peer` is another device of the same platform. */
TILEMOE_API tilemoeStatus tilemoeGetPeerInfo(tilemoeDevice device, int32_t peer,
                                             tilemoePeerInfo* info);

/* A cudaStream_t or hipStream_t. The CPU twin ignores it and runs on the calling thread. */
typedef void* tilemoeStream;

/* For programs that want no vendor header. Memory and streams from the vendor work just as well. */
TILEMOE_API tilemoeStatus tilemoeMalloc(tilemoeDevice device, size_t bytes, void** data);
TILEMOE_API tilemoeStatus tilemoeFree(void* data);
/* In any direction, after earlier work on the stream. Returns once the copy is complete. */
TILEMOE_API tilemoeStatus tilemoeMemcpy(tilemoeDevice device, void* to, const void* from,
                                        size_t bytes, tilemoeStream stream);
TILEMOE_API tilemoeStatus tilemoeStreamCreate(tilemoeDevice device, tilemoeStream* stream);
TILEMOE_API tilemoeStatus tilemoeStreamSynchronize(tilemoeDevice device, tilemoeStream stream);
TILEMOE_API tilemoeStatus tilemoeStreamDestroy(tilemoeDevice device, tilemoeStream stream);

/* Tensors */

typedef enum {
  TILEMOE_FLOAT32 = 0,
  TILEMOE_FLOAT16 = 1,
  TILEMOE_BFLOAT16 = 2,
  TILEMOE_FLOAT8_E4M3FN = 3,
  TILEMOE_FLOAT8_E4M3FNUZ = 4,
  TILEMOE_INT8 = 5,
  TILEMOE_UINT8 = 6,
  TILEMOE_INT32 = 7,
  TILEMOE_INT64 = 8,
  TILEMOE_BOOL = 9
} tilemoeDtype;

#define TILEMOE_MAX_DIMS 6

/* Describes memory that the caller owns. An absent optional tensor is a null tilemoeTensor*. */
typedef struct {
  void* data; /* May be null if there are no elements. */
  tilemoeDevice device;
  int32_t dtype; /* A tilemoeDtype. */
  int32_t ndim;
  int64_t shape[TILEMOE_MAX_DIMS];
  int64_t strides[TILEMOE_MAX_DIMS]; /* In elements. */
} tilemoeTensor;

/* Describes a contiguous tensor. */
TILEMOE_API tilemoeTensor tilemoeMakeTensor(void* data, tilemoeDevice device, int32_t dtype,
                                            int32_t ndim, const int64_t* shape);

/* Executors: planned calls. One is reusable, by one thread at a time. */

typedef struct tilemoeExecutor tilemoeExecutor;
typedef struct tilemoeGroup tilemoeGroup;

#define TILEMOE_ANY_KEY (-1)

/* Plans again with the given tiling key, which may change the workspace size. */
TILEMOE_API tilemoeStatus tilemoeExecutorSetTilingKey(tilemoeExecutor* executor, int32_t key,
                                                      uint64_t* workspace_bytes);
TILEMOE_API tilemoeStatus tilemoeExecutorGetTilingKey(const tilemoeExecutor* executor,
                                                      int32_t* key);
/* Names an argument that the call ignores, or is empty. The text lasts until it is planned again.
 */
TILEMOE_API tilemoeStatus tilemoeExecutorGetWarning(const tilemoeExecutor* executor,
                                                    const char** warning);
/* Points a tensor at other memory. Its dtype, shape, strides and device must be unchanged. */
TILEMOE_API tilemoeStatus tilemoeExecutorSetTensor(tilemoeExecutor* executor, const char* name,
                                                   const tilemoeTensor* tensor);
TILEMOE_API void tilemoeExecutorDestroy(tilemoeExecutor* executor);

/* Any op, by name. Tensors and attributes are in the order of the definition. A plain name takes
 * the arguments of the op's version 1, and "<op>.v2" also those that version 2 appended. */

typedef union {
  int64_t i;     /* int, bool and dtype */
  double f;      /* float */
  const char* s; /* one of the attribute's choices */
  tilemoeGroup* group;
} tilemoeAttr;

/* A JSON array with every op's definition. "inputs", "attrs" and "outputs" are version 1's, and
 * "later" has the rest. The text lives as long as the library. */
TILEMOE_API tilemoeStatus tilemoeDescribeOps(const char** json);

/* A key that is written for one chip has no kernel on the others. */
TILEMOE_API tilemoeStatus tilemoeHasKernel(tilemoeDevice device, const char* op, int32_t key,
                                           bool* has);

/* Fills in each output but for its data. One that this call does not have gets ndim -1. */
TILEMOE_API tilemoeStatus tilemoeInferOutputs(const char* op, const tilemoeTensor* const* inputs,
                                              const tilemoeAttr* attrs, tilemoeTensor* outputs);

/* `tensors` are the inputs followed by the outputs. */
TILEMOE_API tilemoeStatus tilemoeGetWorkspaceSize(const char* op,
                                                  const tilemoeTensor* const* tensors,
                                                  const tilemoeAttr* attrs,
                                                  uint64_t* workspace_bytes,
                                                  tilemoeExecutor** executor);

/* An argument by its name. Set the one member that fits it. */
typedef struct {
  const char* name;
  const tilemoeTensor* tensor; /* An input or an output; null leaves it out. */
  double number;               /* int, float, bool and dtype */
  const char* choice;
  tilemoeGroup* group;
} tilemoeArgument;

/* For ops with many arguments, in any order and of any version. Attributes that are left out take
 * their defaults. */
TILEMOE_API tilemoeStatus tilemoeGetWorkspaceSizeNamed(const char* op,
                                                       const tilemoeArgument* arguments,
                                                       int32_t count, uint64_t* workspace_bytes,
                                                       tilemoeExecutor** executor);

/* The workspace must be aligned to 16 bytes. If `op` is not null, the executor must be that op's.
 */
TILEMOE_API tilemoeStatus tilemoeLaunch(const char* op, void* workspace, uint64_t workspace_bytes,
                                        tilemoeExecutor* executor, tilemoeStream stream);

#endif
