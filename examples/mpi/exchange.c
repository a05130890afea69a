/* An expert-parallel exchange in plain C. setup.h says how to run it.
 *
 * Expert e multiplies a row by e + 1. The values are small integers, so the check is exact. */
#include <stdio.h>
#include <stdlib.h>

#include "setup.h"

enum { kTokens = 48, kHidden = 64, kTopk = 4, kLocalExperts = 8 };

static int experts;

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
  start(argc, argv);
  experts = ranks * kLocalExperts;
  tilemoeGroup* group = join(
      (tilemoeGroupConfig){.dtype = TILEMOE_FLOAT32, .hidden = kHidden, .max_tokens = kTokens});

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

  char done[32];
  snprintf(done, sizeof(done), "received %d rows", rows);
  return finish(group, done, wrong);
}
