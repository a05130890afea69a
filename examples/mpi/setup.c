#include "setup.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int rank, ranks;
static MPI_Comm world;
static tilemoeDevice device;
static int node_size; /* With 0, the group finds out. */

void check(tilemoeStatus status) {
  if (status == TILEMOE_SUCCESS) return;
  fprintf(stderr, "rank %d: %s\n", rank, tilemoeLastError());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static tilemoeDevice best_device(void) {
  for (int32_t platform = TILEMOE_CUDA, count = 0; platform <= TILEMOE_ROCM; ++platform) {
    if (tilemoeGetDeviceCount(platform, &count) == TILEMOE_SUCCESS)
      return (tilemoeDevice){platform, rank % count};
  }
  return (tilemoeDevice){TILEMOE_CPU, 0};
}

void start(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  world = MPI_COMM_WORLD;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &ranks);
  if (argc < 2 || strcmp(argv[1], "cpu") != 0) device = best_device();
  if (argc > 2) node_size = (int)strtol(argv[2], NULL, 10);
}

/* All that tilemoe needs of MPI on GPUs. */
static int all_gather(const void* mine, void* all, size_t bytes, void* communicator) {
  return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE,
                       *(MPI_Comm*)communicator);
}

tilemoeGroup* join(tilemoeGroupConfig config) {
  config.device = device;
  const tilemoeGroupOption options[] = {
      {.name = "node_size", .value.i = node_size},
      {.name = "transport", .pointer = device.platform == TILEMOE_CPU ? mpi_transport() : NULL},
      {.name = NULL}};

  tilemoeGroup* group = NULL;
  check(tilemoeGroupCreateV2(&config, options, rank, ranks, all_gather, (void*)&world, &group));
  return group;
}

int finish(tilemoeGroup* group, const char* done, int wrong) {
  tilemoeDeviceInfo info;
  check(tilemoeGetDeviceInfo(device, &info));
  int64_t sent = 0;
  check(tilemoeGroupGetProperty(group, "network_bytes", &sent));
  printf("rank %d of %d on %s: %s, %d values wrong, %lld bytes to other nodes\n", rank, ranks,
         info.name, done, wrong, (long long)sent);
  MPI_Barrier(world);
  tilemoeGroupDestroy(group);
  MPI_Finalize();
  return wrong != 0;
}

static size_t bytes_of(tilemoeTensor tensor) {
  const size_t element = tensor.dtype == TILEMOE_BOOL       ? 1
                         : tensor.dtype == TILEMOE_BFLOAT16 ? 2
                                                            : 4;
  return tensor.shape[0] * tensor.strides[0] * element;
}

tilemoeTensor allocate(int32_t dtype, int32_t ndim, const int64_t* shape) {
  tilemoeTensor tensor = tilemoeMakeTensor(NULL, device, dtype, ndim, shape);
  check(tilemoeMalloc(device, bytes_of(tensor), &tensor.data));
  return tensor;
}

void upload(tilemoeTensor tensor, const void* values) {
  check(tilemoeMemcpy(device, tensor.data, values, bytes_of(tensor), NULL));
}

void* download(tilemoeTensor tensor) {
  void* values = malloc(bytes_of(tensor));
  check(tilemoeMemcpy(device, values, tensor.data, bytes_of(tensor), NULL));
  return values;
}

void launch(tilemoeStatus (*op)(void*, uint64_t, tilemoeExecutor*, tilemoeStream), uint64_t bytes,
            tilemoeExecutor* executor) {
  void* workspace = NULL;
  check(tilemoeMalloc(device, bytes, &workspace));
  check(op(workspace, bytes, executor, NULL));
  check(tilemoeStreamSynchronize(device, NULL));
  check(tilemoeFree(workspace));
  tilemoeExecutorDestroy(executor);
}
