/* An expert-parallel exchange in plain C, between MPI processes on one node or several.
 *
 *   source DIR/vendors/tilemoe/bin/set_env.bash
 *   cmake -S examples/mpi -B build/mpi && cmake --build build/mpi
 *   mpirun -n 4 build/mpi/exchange [cpu [ranks of a node]]
 *
 * Expert e multiplies a row by e + 1. The values are small integers, so the check is exact. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tilemoe/tilemoe.h>

enum { kTokens = 48, kHidden = 64, kTopk = 4, kLocalExperts = 8 };

static int rank, ranks, experts;
static tilemoeDevice device;

static void check(tilemoeStatus status) {
  if (status == TILEMOE_SUCCESS) return;
  fprintf(stderr, "rank %d: %s\n", rank, tilemoeLastError());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

/* All that tilemoe needs of MPI on GPUs, which use NCCL or RCCL between nodes. */
static int all_gather(const void* mine, void* all, size_t bytes, void* communicator) {
  return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE,
                       *(MPI_Comm*)communicator);
}

/* The CPU twin also needs a transport between nodes. */

typedef struct {
  int count;
  int peers[4 * TILEMOE_MAX_RANKS];
  MPI_Request requests[4 * TILEMOE_MAX_RANKS];
} Swap;

static int start_swap(const tilemoeMessage* messages, size_t count, void* user) {
  Swap* swap = user;
  int error = MPI_SUCCESS;
  for (swap->count = 0; swap->count < (int)count && error == MPI_SUCCESS; ++swap->count) {
    const tilemoeMessage m = messages[swap->count];
    MPI_Request* request = &swap->requests[swap->count];
    swap->peers[swap->count] = m.peer;
    error = m.send ? MPI_Isend(m.data, (int)m.bytes, MPI_BYTE, m.peer, 0, MPI_COMM_WORLD, request)
                   : MPI_Irecv(m.data, (int)m.bytes, MPI_BYTE, m.peer, 0, MPI_COMM_WORLD, request);
  }
  return error;
}

static int poll_swap(int32_t* awaited, void* user) {
  Swap* swap = user;
  for (int i = 0; i < swap->count; ++i) {
    int done = 0;
    const int error = MPI_Test(&swap->requests[i], &done, MPI_STATUS_IGNORE);
    *awaited = swap->peers[i];
    if (error != MPI_SUCCESS || !done) return error;
  }
  *awaited = -1;
  return 0;
}

static void abort_swap(void* user) {
  Swap* swap = user;
  for (int i = 0; i < swap->count; ++i) {
    if (swap->requests[i] != MPI_REQUEST_NULL) MPI_Cancel(&swap->requests[i]);
  }
}

static tilemoeDevice best_device(void) {
  for (int32_t platform = TILEMOE_CUDA, count = 0; platform <= TILEMOE_ROCM; ++platform) {
    if (tilemoeGetDeviceCount(platform, &count) == TILEMOE_SUCCESS)
      return (tilemoeDevice){platform, rank % count};
  }
  return (tilemoeDevice){TILEMOE_CPU, 0};
}

/* Tensors. This program frees none of them before it ends. */

static size_t bytes_of(tilemoeTensor tensor) {
  return tensor.shape[0] * tensor.strides[0] * (tensor.dtype == TILEMOE_BOOL ? 1 : 4);
}

static tilemoeTensor allocate(int32_t dtype, int32_t ndim, const int64_t* shape) {
  tilemoeTensor tensor = tilemoeMakeTensor(NULL, device, dtype, ndim, shape);
  check(tilemoeMalloc(device, bytes_of(tensor), &tensor.data));
  return tensor;
}

#define TENSOR(dtype, ...) \
  allocate(TILEMOE_##dtype, sizeof((int64_t[]){__VA_ARGS__}) / 8, (int64_t[]){__VA_ARGS__})

static void upload(tilemoeTensor tensor, const void* values) {
  check(tilemoeMemcpy(device, tensor.data, values, bytes_of(tensor), NULL));
}

static void* download(tilemoeTensor tensor) {
  void* values = malloc(bytes_of(tensor));
  check(tilemoeMemcpy(device, values, tensor.data, bytes_of(tensor), NULL));
  return values;
}

/* An op's second phase. A real program would keep the executor, and launch it at every step. */
static void launch(tilemoeStatus (*op)(void*, uint64_t, tilemoeExecutor*, tilemoeStream),
                   uint64_t bytes, tilemoeExecutor* executor) {
  void* workspace = NULL;
  check(tilemoeMalloc(device, bytes, &workspace));
  check(op(workspace, bytes, executor, NULL));
  check(tilemoeStreamSynchronize(device, NULL));
  check(tilemoeFree(workspace));
  tilemoeExecutorDestroy(executor);
}

/* Replaces each row by the sum of what this rank's experts make of it. */
static void run_experts(tilemoeTensor rows, tilemoeTensor local_ids, int count) {
  float(*values)[kHidden] = download(rows);
  int32_t(*ids)[kTopk] = download(local_ids);
  for (int row = 0; row < count; ++row) {
    int scale = 0;
    for (int k = 0; k < kTopk; ++k)
      scale += ids[row][k] < 0 ? 0 : rank * kLocalExperts + ids[row][k] + 1;
    for (int h = 0; h < kHidden; ++h) values[row][h] *= (float)scale;
  }
  upload(rows, values);
  free(values);
  free(ids);
}

/* Sends the tokens to their experts and back, and returns how many rows this rank received. */
static int exchange(tilemoeGroup* group, tilemoeTensor x, tilemoeTensor ids, tilemoeTensor y) {
  uint64_t bytes = 0;
  tilemoeExecutor* executor = NULL;

  const tilemoeTensor per_rank = TENSOR(INT32, ranks);
  const tilemoeTensor per_expert = TENSOR(INT32, experts);
  const tilemoeTensor in_rank = TENSOR(BOOL, kTokens, ranks);
  const tilemoeTensor slots = TENSOR(INT32, kTokens, kTopk, 2);
  check(tilemoeDispatchLayoutGetWorkspaceSize(&ids, experts, ranks, &per_rank, &per_expert,
                                              &in_rank, &slots, &bytes, &executor));
  launch(tilemoeDispatchLayout, bytes, executor);

  const tilemoeTensor send_data = TENSOR(INT32, 3 * experts);
  const tilemoeTensor recv_data = TENSOR(INT32, 3 * experts);
  const tilemoeTensor offsets = TENSOR(INT32, experts);
  const tilemoeTensor counts = TENSOR(INT32, ranks, ranks);
  check(tilemoeNotifyDispatchGetWorkspaceSize(&send_data, &per_expert, &per_rank, group, kTokens,
                                              "all", &offsets, &recv_data, &counts, &bytes,
                                              &executor));
  launch(tilemoeNotifyDispatch, bytes, executor);

  /* The counts size the outputs. The worst case, ranks × kTokens rows, would need no read-back. */
  int32_t* sent = download(counts);
  int rows = 0;
  for (int source = 0; source < ranks; ++source) rows += sent[source * ranks + rank];
  free(sent);

  const tilemoeTensor recv_x = TENSOR(FLOAT32, rows, kHidden);
  const tilemoeTensor recv_ids = TENSOR(INT32, rows, kTopk);
  const tilemoeTensor recv_src = TENSOR(INT32, rows);
  const tilemoeTensor recv_rows = TENSOR(INT32, 1);
  check(tilemoeDispatchGetWorkspaceSize(&x, &ids, NULL, NULL, &slots, &counts, group, experts, rows,
                                        0, "all", &recv_x, &recv_ids, NULL, NULL, &recv_src,
                                        &recv_rows, NULL, NULL, NULL, &bytes, &executor));
  launch(tilemoeDispatch, bytes, executor);

  run_experts(recv_x, recv_ids, rows);

  check(tilemoeCombineGetWorkspaceSize(&recv_x, &slots, &counts, NULL, group, 0, "all", &y, &bytes,
                                       &executor));
  launch(tilemoeCombine, bytes, executor);
  check(tilemoeGroupCheck(group)); /* What the kernels found, such as a rank that never came. */
  return rows;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &ranks);
  experts = ranks * kLocalExperts;
  if (argc < 2 || strcmp(argv[1], "cpu") != 0) device = best_device();

  const tilemoeGroupConfig config = {
      .device = device, .dtype = TILEMOE_FLOAT32, .hidden = kHidden, .max_tokens = kTokens};
  static Swap swap;
  const tilemoeTransport mpi = {
      .start = start_swap, .poll = poll_swap, .abort = abort_swap, .user = &swap};
  const tilemoeGroupOption options[] = {
      {.name = "node_size", .value.i = argc > 2 ? atoi(argv[2]) : 0}, /* 0 finds out. */
      {.name = "transport", .pointer = device.platform == TILEMOE_CPU ? &mpi : NULL},
      {.name = NULL}};
  tilemoeGroup* group = NULL;
  check(tilemoeGroupCreateV2(&config, options, rank, ranks, all_gather, (void*)&world, &group));

  static float tokens[kTokens][kHidden];
  static int32_t routes[kTokens][kTopk];
  srand(rank + 1);
  for (int t = 0; t < kTokens; ++t) {
    for (int h = 0; h < kHidden; ++h) tokens[t][h] = (float)(rand() % 201 - 100);
    for (int k = 0, first = rand(); k < kTopk; ++k)
      routes[t][k] = (first % experts + 3 * k) % experts;
  }
  const tilemoeTensor x = TENSOR(FLOAT32, kTokens, kHidden);
  const tilemoeTensor ids = TENSOR(INT32, kTokens, kTopk);
  const tilemoeTensor y = TENSOR(FLOAT32, kTokens, kHidden);
  upload(x, tokens);
  upload(ids, routes);

  const int rows = exchange(group, x, ids, y);

  float(*result)[kHidden] = download(y);
  int wrong = 0;
  for (int t = 0; t < kTokens; ++t) {
    int scale = 0;
    for (int k = 0; k < kTopk; ++k) scale += routes[t][k] + 1;
    for (int h = 0; h < kHidden; ++h) wrong += result[t][h] != tokens[t][h] * (float)scale;
  }
  free(result);

  tilemoeDeviceInfo info;
  check(tilemoeGetDeviceInfo(device, &info));
  int64_t sent = 0;
  check(tilemoeGroupGetProperty(group, "network_bytes", &sent));
  printf("rank %d of %d on %s: received %d rows, %d values wrong, %lld bytes to other nodes\n",
         rank, ranks, info.name, rows, wrong, (long long)sent);
  MPI_Barrier(world);
  tilemoeGroupDestroy(group);
  MPI_Finalize();
  return wrong != 0;
}
