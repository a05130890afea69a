/* Planning a call for a device and a group that need not exist. */
#ifndef TILEMOE_INSPECT_H_
#define TILEMOE_INSPECT_H_

#include "tilemoe/core.h"
#include "tilemoe/group.h"

typedef struct {
  int32_t platform; /* A tilemoePlatform. */
  tilemoeDeviceInfo device;
  /* These stand in for a collective op's group attribute. Each rank has a device of its own. */
  tilemoeGroupConfig group;
  int32_t rank;
  int32_t rank_size;
} tilemoeTarget;

/* A JSON object with the key, launches, workspace and tiling struct. The inputs' data is not read.
 * `key` may be TILEMOE_ANY_KEY. The text lives until this thread's next call of this function. */
TILEMOE_API tilemoeStatus tilemoeDescribeTiling(const char* op, const tilemoeTensor* const* inputs,
                                                const tilemoeAttr* attrs,
                                                const tilemoeTarget* target, int32_t key,
                                                const char** json);

/* The same for a group with options, such as "node_size". A launch of stage -1 is a swap of frames.
 */
TILEMOE_API tilemoeStatus tilemoeDescribeTilingV2(
    const char* op, const tilemoeTensor* const* inputs, const tilemoeAttr* attrs,
    const tilemoeTarget* target, const tilemoeGroupOption* options, int32_t key, const char** json);

/* Refuses what the op would refuse on the target, in the same words. `tensors` are
 * the inputs followed by the outputs, of which any may be null and is then not checked. They must
 * be on the group's device, if the op has a group. Their addresses are compared, and not read. */
TILEMOE_API tilemoeStatus tilemoeCheckCall(const char* op, const tilemoeTensor* const* tensors,
                                           const tilemoeAttr* attrs, const tilemoeTarget* target,
                                           int32_t key);

#endif
