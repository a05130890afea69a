/* Groups. The ranks of a node address each other's windows, and those of different nodes swap
 * frames through NCCL or RCCL, or on the CPU twin through the caller's tilemoeTransport.
 *
 * Every rank makes the same collective calls in the same order, each after its last one in stream
 * order. A launch is refused while another thread is in one on that rank. tilemoeGroupGetStatus and
 * tilemoeGroupAbort are safe from any thread. */
#ifndef TILEMOE_GROUP_H_
#define TILEMOE_GROUP_H_

#include "tilemoe/core.h"

#define TILEMOE_MAX_RANKS 384

/* Zero selects a field's default. All but `device`, `timeout_s` and `name` are equal on all ranks.
 */
typedef struct {
  tilemoeDevice device;
  int32_t dtype;        /* With `hidden`, the widest row that is sent. */
  int64_t hidden;       /* Required. */
  int64_t max_tokens;   /* Required: the most tokens that a rank dispatches in a call. */
  int64_t max_topk;     /* Default: 32. */
  int64_t max_scales;   /* Scales a row. Default: one for each 128 columns. */
  int64_t blocks;       /* For an exchange. Default: its share of the cores, up to 32; on AMD 80. */
  uint64_t first_epoch; /* The number of the first call. */
  double timeout_s;     /* For each wait. Default: TILEMOE_TIMEOUT_S, or else 100. */
  const char* name;     /* Unique in the process; how graphs refer to the group. */
  int64_t ll_max_tokens;   /* The same bound for the low-latency mode. Default: no such mode. */
  int64_t ll_combine_rows; /* Of the buffer "ll_combine_x". Default: rank_size × ll_max_tokens. */
} tilemoeGroupConfig;

typedef struct {
  int32_t peer; /* A rank of the group, on another node. */
  bool send;    /* Or receive. */
  void* data;
  size_t bytes; /* Never 0, and equal at both ends. */
} tilemoeMessage;

/* How host memory crosses between nodes. The library calls it only from the thread that is making
 * the group or launching on it, and keeps the deadline itself. A function returns 0 on success. */
typedef struct {
  /* May be null. Every rank calls it once, if the ranks turn out to be on several nodes. A rank's
   * peers will be those with its remainder by `node_size`. It should give up after the timeout. */
  int (*connect)(int32_t node_size, void* user);
  /* Starts all the messages, and waits for none. Those between two ranks match in order, and
   * there are at most four for each peer. */
  int (*start)(const tilemoeMessage* messages, size_t count, void* user);
  /* Sets `awaited` to the peer of one that is unfinished or has failed, or to -1 if all are done.
   * It may wait for some milliseconds. */
  int (*poll)(int32_t* awaited, void* user);
  /* Gives up the messages, whose memory it must not touch again. Nothing is called after it. */
  void (*abort)(void* user);
  void* user;
} tilemoeTransport;

/* The config is fixed for good. Later settings are options, in a list that a null name ends. All
 * but the last are equal on all ranks.
 *
 *   "num_experts"  i  Default: not stated.
 *   "node_size"    i  Default: the ranks that run under one boot of a kernel, have one value of
 *                     TILEMOE_NODE, and can map each other's windows.
 *   "frame_bytes"  i  Between nodes, the window's room for frames. A call that needs more takes
 *                     rounds. Default: 24 × max_tokens rows, or one low-latency round if larger.
 *   "transport"       A tilemoeTransport, which is copied. The twin needs it between nodes. */
typedef struct {
  const char* name;
  tilemoeAttr value;
  const void* pointer; /* In place of `value`, for an option that is a struct. */
} tilemoeGroupOption;

/* The deadline of each wait that this config asks for. */
TILEMOE_API tilemoeStatus tilemoeGroupGetTimeout(const tilemoeGroupConfig* config, double* seconds);

/* Gathers `bytes` from every rank into `all`, in rank order. Returns 0 on success. The library
 * cannot end it, so it should give up after tilemoeGroupGetTimeout. */
typedef int (*tilemoeAllGather)(const void* mine, void* all, size_t bytes, void* user);

/* Collective. If it fails on one rank, it fails on all. */
TILEMOE_API tilemoeStatus tilemoeGroupCreate(const tilemoeGroupConfig* config, int32_t rank,
                                             int32_t rank_size, tilemoeAllGather all_gather,
                                             void* user, tilemoeGroup** group);

TILEMOE_API tilemoeStatus tilemoeGroupCreateV2(const tilemoeGroupConfig* config,
                                               const tilemoeGroupOption* options, int32_t rank,
                                               int32_t rank_size, tilemoeAllGather all_gather,
                                               void* user, tilemoeGroup** group);

/* Makes all ranks in this process, from a config each. Give each rank a stream of its own, or on
 * the CPU twin a thread. On the twin, "node_size" makes them several nodes. */
TILEMOE_API tilemoeStatus tilemoeGroupCreateLocal(const tilemoeGroupConfig* configs,
                                                  int32_t rank_size, tilemoeGroup** groups);

TILEMOE_API tilemoeStatus tilemoeGroupCreateLocalV2(const tilemoeGroupConfig* configs,
                                                    const tilemoeGroupOption* options,
                                                    int32_t rank_size, tilemoeGroup** groups);

/* Poisons the group, and ends this rank's waits within a few milliseconds. */
TILEMOE_API tilemoeStatus tilemoeGroupAbort(tilemoeGroup* group);

/* While this thread waits for a peer, in a launch on the CPU twin or in a recovery, `check` is
 * called some twenty times a second. If it returns true, the group is aborted and the call returns
 * TILEMOE_INTERRUPTED. Null removes it. */
TILEMOE_API void tilemoeSetInterruptCheck(bool (*check)(void));

/* Goes on after a fault, when this rank's stream is idle. The ranks that call within `wait_s` of
 * the first (0: the group's timeout) agree that the rest have failed, and each gets a `fresh` group
 * with new windows. It has the same rank numbers, and takes over the name. Routes to a failed rank
 * are dropped. A rank that comes too late gets TILEMOE_TIMEOUT.
 *
 * The old group refuses every launch, and is still to be destroyed. If survivors share a process,
 * its memory is freed only with the next recovery, or with the fresh group. */
TILEMOE_API tilemoeStatus tilemoeGroupRecover(tilemoeGroup* group, double wait_s,
                                              tilemoeGroup** fresh);

/* Under TILEMOE_TRACE, adds the rank's calls so far to the file. Freeing the group does so too, but
 * cannot tell of a failure. */
TILEMOE_API tilemoeStatus tilemoeGroupSaveTrace(tilemoeGroup* group);

/* Frees the name ahead of tilemoeGroupDestroy: frameworks no longer find the group, but its buffers
 * stay valid. */
TILEMOE_API void tilemoeGroupWithdraw(tilemoeGroup* group);

/* The window lives on until the rank's executors, and its peers in this process, are gone too.
 * It is then freed once no other process maps it. That is awaited for an eighth of the timeout, and
 * a second at most; otherwise it is freed when this process next makes or frees a window. */
TILEMOE_API void tilemoeGroupDestroy(tilemoeGroup* group);

typedef struct {
  const char* name;
  int32_t rank;
  int32_t rank_size;
  int32_t max_tokens;
  int32_t max_row_bytes;
  int32_t max_topk;
  int32_t max_scales;
  int32_t blocks;
  int32_t max_blocks;
  uint64_t window_bytes;
  double timeout_s;
  int32_t ll_max_tokens;
  int32_t ll_combine_rows;
  bool failed[TILEMOE_MAX_RANKS]; /* By rank. */
} tilemoeGroupInfo;

TILEMOE_API tilemoeStatus tilemoeGroupGetInfo(const tilemoeGroup* group, tilemoeGroupInfo* info);

/* The info is fixed for good. Later facts go by name:
 *
 *   "processes_on_device"  The group's processes that use this rank's GPU. They take turns on it,
 *                          which makes each exchange last milliseconds. 1 on the CPU twin.
 *   "node_size"            The ranks of each node, which are consecutive.
 *   "split"                1 if ranks became separate nodes because they cannot map each other.
 *   "frame_bytes"          As the option, and 0 on one node.
 *   "network_bytes"        All that the rank has enqueued for other nodes, but for graph replays.
 */
TILEMOE_API tilemoeStatus tilemoeGroupGetProperty(const tilemoeGroup* group, const char* name,
                                                  int64_t* value);

/* A buffer of the window. A contiguous tensor that starts at it is not copied by its op.
 *
 * "recv_x", "recv_topk_ids", "recv_topk_weights", "recv_scales" and "recv_src" are for those
 * outputs of dispatch; they hold until this rank's next dispatch starts. "combine_x" is for
 * combine's x; it may be written whenever this rank is not in a combine.
 *
 * With "ll_" before them, the names are those of ll_dispatch's and ll_combine's buffers. What
 * ll_dispatch delivers holds until this rank's next collective call has read its inputs.
 *
 * A group that spans nodes has none of them. */
TILEMOE_API tilemoeStatus tilemoeGroupGetBuffer(const tilemoeGroup* group, const char* name,
                                                void** data, uint64_t* bytes);

/* Returns what finished kernels have reported. It does not synchronise. Every launch on the group
 * makes this check first, and launches nothing if it fails. */
TILEMOE_API tilemoeStatus tilemoeGroupCheck(tilemoeGroup* group);

/* What a kernel reported. `kind` gives the meaning of the rest:
 *
 *   "timeout"    `peer` did not come within `limit` ms. If it is on another node, `value`, then
 *                `index` is 1, or 2 if the link to it was lost.
 *   "signature"  In `field`, `peer` has `value` and `reporter` has `limit`.
 *   "handle"     `peer` has `value` rows for rank `index`; the handle of `reporter` says `limit`.
 *   "count"      `peer` has `value` rows for rank `index`, outside [0, limit].
 *   "few_rows"   A combine got `limit` rows for the `value` that were received.
 *   "bad_row"    The handle of `reporter` has `value` for `peer`, outside [0, limit).
 *   "left", "aborted", "overlap"   `reporter` began a recovery, aborted, or ran two calls at once.
 *   "bad_id"     Token `index` names expert `value` of `limit`.
 *   "bad_slot"   Token `index` has slot `value` on `peer`, which the handle does not hold.
 *   "capacity"   `value` rows arrived for a capacity of `limit`.
 *   "overflow"   `value` routes arrived for local expert `index`, which has room for `limit`.
 *   "inexact"    Dtype `limit` cannot hold what `peer` has for expert `index`.
 *
 * The fields are "op", "variant", "dtype", "width", "experts", "topk", "id_type", "weights",
 * "scales", "scale_type", "blocks", "bound", "layer" and "dispatch", and between nodes also
 * "frame_tokens" and "invariant". */
typedef struct {
  const char* kind;
  const char* op;
  const char* field;
  int32_t reporter;
  int32_t peer;
  int64_t index;
  int64_t value;
  int64_t limit;
  uint64_t epoch;
} tilemoeFault;

/* Whether this thread's latest failure was such a report. If so, it is put in `fault`. */
TILEMOE_API bool tilemoeLastFault(tilemoeFault* fault);

/* Fails as tilemoeGroupCheck would with this report, so that tilemoeLastError gives its words. */
TILEMOE_API tilemoeStatus tilemoeRaiseFault(const tilemoeFault* fault);

typedef struct {
  const char* op; /* The latest call to start on the device; "" before the first. */
  uint64_t epoch; /* Its number. */
  bool poisoned;
  int32_t
      awaited_count; /* Ranks that it has been awaiting for over a millisecond, or gave up on. */
  int32_t awaited[TILEMOE_MAX_RANKS];
} tilemoeGroupStatus;

/* Reads host memory only, so it works while kernels run and graphs replay. */
TILEMOE_API tilemoeStatus tilemoeGroupGetStatus(const tilemoeGroup* group,
                                                tilemoeGroupStatus* status);

#endif
