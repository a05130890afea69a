/* A whole expert-parallel layer in plain C: router, top-k, dispatch, experts and combine are one
 * call. setup.h says how to run it.
 *
 * Each value is a hash of its place, so a rank can check its tokens against every rank's experts.
 */
#include <math.h>
#include <stdlib.h>

#include "setup.h"

enum { kHidden = 64, kIntermediate = 32, kTopk = 2, kLocalExperts = 4 };
enum { kPrefillTokens = 48, kDecodeTokens = 4 };
enum Matrix { kX, kRouter, kW1, kW2 };

/* A multiple of 1/64 in [-1/2, 1/2), which bfloat16 holds exactly. Rows count on from one rank or
 * expert to the next. */
static float value(enum Matrix matrix, int row, int column) {
  uint32_t hash = ((uint32_t)row * 4 + matrix) * 0x9e3779b1U + (uint32_t)column * 0x85ebca77U;
  hash = (hash ^ hash >> 15) * 0xc2b2ae3dU;
  return (float)(hash >> 26) / 64 - 0.5F;
}

typedef union {
  float value;
  uint32_t bits; /* The upper half is the bfloat16. */
} Float;

/* Fills a bfloat16 tensor with the matrix's rows from `first` on. */
static tilemoeTensor filled(tilemoeTensor tensor, enum Matrix matrix, int first) {
  const int columns = (int)tensor.shape[tensor.ndim - 1];
  const int count = (int)(tensor.shape[0] * tensor.strides[0]);
  uint16_t* values = malloc(count * sizeof(uint16_t));
  for (int i = 0; i < count; ++i)
    values[i] = (Float){value(matrix, first + i / columns, i % columns)}.bits >> 16;
  upload(tensor, values);
  free(values);
  return tensor;
}

static double times_token(enum Matrix matrix, int row, int token) {
  double sum = 0;
  for (int h = 0; h < kHidden; ++h) sum += value(matrix, row, h) * value(kX, token, h);
  return sum;
}

/* An expert's w1 is its gate, and then its up projection. */
static void add_expert(int expert, int token, double weight, double* y) {
  for (int i = 0; i < kIntermediate; ++i) {
    const double gate = times_token(kW1, 2 * expert * kIntermediate + i, token);
    const double up = times_token(kW1, (2 * expert + 1) * kIntermediate + i, token);
    const double activated = gate / (1 + exp(-gate)) * up;
    for (int h = 0; h < kHidden; ++h)
      y[h] += weight * activated * value(kW2, expert * kHidden + h, i);
  }
}

/* The layer on the host. Of experts with equal logits, the first is the better. */
static void reference(int token, double* y) {
  const int experts = ranks * kLocalExperts;
  double total = 0;
  for (int e = 0; e < experts; ++e) total += exp(times_token(kRouter, e, token));
  for (int e = 0; e < experts; ++e) {
    const double logit = times_token(kRouter, e, token);
    int better = 0;
    for (int other = 0; other < experts; ++other) {
      const double theirs = times_token(kRouter, other, token);
      better += theirs > logit || (theirs == logit && other < e);
    }
    if (better < kTopk) add_expert(e, token, exp(logit) / total, y);
  }
}

/* The layer rounds to bfloat16 four times, so a value may be off by 1/64 of its row's largest. */
static int count_wrong(tilemoeTensor y, int first_token) {
  uint16_t(*result)[kHidden] = download(y);
  int wrong = 0;
  for (int t = 0; t < y.shape[0]; ++t) {
    double expected[kHidden] = {0};
    reference(first_token + t, expected);
    double largest = 0;
    for (int h = 0; h < kHidden; ++h) largest = fmax(largest, fabs(expected[h]));
    for (int h = 0; h < kHidden; ++h) {
      const Float got = {.bits = (uint32_t)result[t][h] << 16};
      wrong += !(fabs(got.value - expected[h]) <= largest / 64);
    }
  }
  free(result);
  return wrong;
}

int main(int argc, char** argv) {
  start(argc, argv);
  tilemoeGroup* group =
      join((tilemoeGroupConfig){.dtype = TILEMOE_BFLOAT16,
                                .hidden = kHidden,
                                .max_tokens = kPrefillTokens,
                                .ll_max_tokens = kDecodeTokens,
                                .ll_combine_rows = ranks * kDecodeTokens * kTopk});

  /* Every rank has the whole router, and its own experts. */
  const int first = rank * kLocalExperts;
  const tilemoeTensor router = filled(TENSOR(BFLOAT16, ranks * kLocalExperts, kHidden), kRouter, 0);
  const tilemoeTensor w1 = filled(TENSOR(BFLOAT16, kLocalExperts, 2 * kIntermediate, kHidden), kW1,
                                  first * 2 * kIntermediate);
  const tilemoeTensor w2 =
      filled(TENSOR(BFLOAT16, kLocalExperts, kHidden, kIntermediate), kW2, first * kHidden);

  /* Up to ll_max_tokens, the bound selects the low-latency exchange. */
  const int bounds[] = {kPrefillTokens, kDecodeTokens};
  int wrong = 0;
  for (int step = 0; step < 2; ++step) {
    const int tokens = bounds[step] - rank % 2; /* Ranks may differ, within the bound. */
    const int first_token = (step * ranks + rank) * kPrefillTokens;
    const tilemoeTensor x = filled(TENSOR(BFLOAT16, tokens, kHidden), kX, first_token);
    const tilemoeTensor y = TENSOR(BFLOAT16, tokens, kHidden);
    const tilemoeArgument arguments[] = {{"x", .tensor = &x},
                                         {"router", .tensor = &router},
                                         {"w1", .tensor = &w1},
                                         {"w2", .tensor = &w2},
                                         {"topk", .number = kTopk},
                                         {"group", .group = group},
                                         {"token_bound", .number = bounds[step]},
                                         {"y", .tensor = &y}};
    uint64_t bytes = 0;
    tilemoeExecutor* executor = NULL;
    check(tilemoeGetWorkspaceSizeNamed("moe_layer", arguments,
                                       sizeof(arguments) / sizeof(*arguments), &bytes, &executor));
    launch(tilemoeMoeLayer, bytes, executor);
    check(tilemoeGroupCheck(group)); /* What the kernels found, such as a rank that never came. */
    wrong += count_wrong(y, first_token);
  }
  return finish(group, "ran a prefill and a decode step", wrong);
}
