/* Between nodes GPUs use NCCL or RCCL. The CPU twin needs a transport from its caller. */
#include <mpi.h>

#include "setup.h"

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

const tilemoeTransport* mpi_transport(void) {
  static Swap swap;
  static const tilemoeTransport transport = {
      .start = start_swap, .poll = poll_swap, .abort = abort_swap, .user = &swap};
  return &transport;
}
