/* What the examples share. Each runs between MPI processes, on one node or several:
 *
 *   source DIR/vendors/tilemoe/bin/set_env.bash
 *   cmake -S examples/mpi -B build/mpi && cmake --build build/mpi
 *   mpirun -n 4 build/mpi/EXAMPLE [cpu [ranks of a node]] */
#ifndef SETUP_H_
#define SETUP_H_

#include <tilemoe/tilemoe.h>

extern int rank, ranks;

/* Starts MPI, and picks this rank's device. */
void start(int argc, char** argv);

/* Makes a group of all ranks, on their devices. */
tilemoeGroup* join(tilemoeGroupConfig config);

/* Prints the rank's result and ends MPI. Returns the program's exit status. */
int finish(tilemoeGroup* group, const char* done, int wrong);

/* Ends all ranks if the status is an error. */
void check(tilemoeStatus status);

/* Tensors. These programs free none of them before they end. */
tilemoeTensor allocate(int32_t dtype, int32_t ndim, const int64_t* shape);
void upload(tilemoeTensor tensor, const void* values);
void* download(tilemoeTensor tensor); /* The caller frees the values. */

#define TENSOR(dtype, ...) \
  allocate(TILEMOE_##dtype, sizeof((int64_t[]){__VA_ARGS__}) / 8, (int64_t[]){__VA_ARGS__})

/* An op's second phase. A real program would keep the executor, and launch it at every step. */
void launch(tilemoeStatus (*op)(void*, uint64_t, tilemoeExecutor*, tilemoeStream), uint64_t bytes,
            tilemoeExecutor* executor);

const tilemoeTransport* mpi_transport(void);

#endif
