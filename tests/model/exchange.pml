// The flags and the buffer reuse of op_kernel/exchange/link.h, for ranks that make any endless
// sequence of collectives. Each inline below follows the kernel of its name.
//
// A flag or a buffer holds the epoch of the call that last wrote it. Whoever reads a buffer asserts
// that epoch: an earlier one is a stale read, and a later one an early overwrite.
//
// Two things keep the states few. Epochs count from the slowest rank's call, which is 1, and all
// before it are 0. And a store to every peer is one step, kept under its writer: a reader that is
// slow to look stands for a store that is slow to land.
//
//   spin -DRANKS=2 -DBLOCKS=2 -run -m1000000 exchange.pml
//
// RANKS is 2 or 3, and BLOCKS 1 or 2. A call has one block or all; with APART it has all, and a
// launch for each step. Each switch below takes away one guard, and must make the check fail.

#ifdef NO_SLOT_GUARD
#define SLOTS_IN_USE false
#else
#define SLOTS_IN_USE follows_ll_dispatch[rank]
#endif

#ifdef ROUTES_AT_ANY_TIME
#define MAY_RETURN_ROUTES true
#else
#define MAY_RETURN_ROUTES follows_dispatch[rank]
#endif

#ifdef PARTS_AT_ANY_TIME
#define FIRST_OF_A_LAYER kFirstPart
#else
#define FIRST_OF_A_LAYER kDispatchRoutes
#endif

#ifdef ONE_MAILBOX
#define MAILBOX 0
#else
#define MAILBOX PARITY
#endif

#ifdef ONE_OUTBOX
#define OUTBOX 0
#else
#define OUTBOX PARITY
#endif

#ifdef ONE_INBOX
#define INBOX 0
#else
#define INBOX PARITY
#endif

#ifdef ONE_LANDING
#define LANDING 0
#else
#define LANDING PARITY
#endif

#ifdef EXACT_FLAGS
#define RAISED(flag) (flag == EPOCH)
#else
#define RAISED(flag) (flag >= EPOCH)
#endif

mtype = {
  kNotifyDispatch, kDispatch, kCombinePull, kCombinePush,
  kLlDispatch, kLlDispatchByExpert, kLlCombinePull, kLlCombinePush, kAwaitRoutes,
  kDispatchRoutes, kFirstPart, kSecondPart
};

#define ANNOUNCE 1
#define TRANSFER 2
#define FINISH 4

// A word for each block that a rank can have. Of a buffer, it is the share that the block writes.
#define WORDS (RANKS * BLOCKS)
#define OF(rank, block) word[(rank) * BLOCKS + (block)]
typedef Words { byte word[WORDS] }
typedef Headers { byte from[RANKS] }

Headers mailbox[2], inbox[2];
Words done_flags, barriers;
Words recv_x, combine_x, landing;
Words late_rows;  // The rows of recv_x that a second part fills.
Words slots, outbox[2], ll_combine_x, ll_landing[2];

// What the ranks agree on, by epoch. None is ever more than one call ahead of another.
mtype op[3];
byte blocks[3];
bit odd;  // Whether the true epochs are an odd number above these.

byte epoch[RANKS] = 1;
byte last_dispatch[RANKS];
mtype due[RANKS];  // The call that must come next, within a layer that sends its rows in parts.
bool follows_dispatch[RANKS];
bool follows_ll_dispatch[RANKS];
bool uses_barrier[RANKS];  // Whether the rank's blocks use a grid barrier in this call.
byte steps[RANKS];         // The steps of the launch in flight.
byte running[RANKS];       // A bit for each block of that launch that has yet to end.

hidden byte i;

#define EPOCH epoch[rank]
#define PARITY ((EPOCH + odd) % 2)
#define OP op[EPOCH]
#define LAST_BLOCK (blocks[EPOCH] - 1)
#define RUNS(step) ((my_steps & (step)) != 0)
#define ALL(holds) (holds(0) && holds(1) && holds(RANKS - 1))

#define WHEN(condition, action) if :: condition -> action :: else fi
// Spin cannot end a d_step with a loop.
#define EACH(count, action) for (i : 0 .. (count) - 1) { action }; skip

// Buffers

inline write(buffer) {
  d_step { EACH(BLOCKS, WHEN(i % blocks[EPOCH] == block, buffer.OF(rank, i) = EPOCH)) }
}

inline fill(buffer, value) { d_step { EACH(BLOCKS, buffer.OF(rank, i) = value) } }

inline read(buffer, expected) { d_step { EACH(WORDS, assert(buffer.word[i] == expected)) } }

// Link

#define POSTED(r) RAISED(mailbox[MAILBOX].from[r])
#define DONE(r) (RAISED(done_flags.OF(r, 0)) && RAISED(done_flags.OF(r, LAST_BLOCK)))

inline post() { mailbox[MAILBOX].from[rank] = EPOCH }

inline receive() {
  d_step { ALL(POSTED) -> EACH(RANKS, assert(mailbox[MAILBOX].from[i] == EPOCH)) }
}

inline signal_done() { done_flags.OF(rank, block) = EPOCH }
// Beside this wait, a wave reads every header again for the call's identity.
inline await_done() {
  d_step { ALL(DONE) -> EACH(RANKS, assert(mailbox[MAILBOX].from[i] == EPOCH)) }
}

// Kernels

// Every call but an ll_dispatch may take the fixed slots as an input.
inline read_inputs() { atomic { WHEN(follows_ll_dispatch[rank], read(slots, EPOCH - 1)) } }

inline notify_dispatch() {
  WHEN(RUNS(ANNOUNCE) && block == 0, read_inputs(); post());
  WHEN(RUNS(TRANSFER) && block == 0, receive())
}

inline dispatch() {
  WHEN(RUNS(ANNOUNCE) && block == 0, post());
  WHEN(RUNS(TRANSFER), receive(); read_inputs(); write(recv_x); fill(late_rows, 0); signal_done());
  WHEN(RUNS(FINISH) && block == 0, await_done(); read(recv_x, EPOCH))
}

// The overlapped dispatch, of op_kernel/layer/send_rows.hip: the routes, and then two parts.
inline dispatch_routes() {
  WHEN(RUNS(ANNOUNCE) && block == 0, post());
  WHEN(RUNS(TRANSFER), receive(); read_inputs(); signal_done());
  WHEN(RUNS(FINISH) && block == 0, await_done())
}

inline send_rows(buffer) {
  WHEN(RUNS(ANNOUNCE) && block == 0, post());
  WHEN(RUNS(TRANSFER), write(buffer); signal_done());
  WHEN(RUNS(FINISH), receive(); await_done())
}

inline stage(buffer) {
  read_inputs();
  write(buffer);
  barriers.OF(rank, block) = EPOCH;
  WHEN(block == 0, RAISED(barriers.OF(rank, LAST_BLOCK)))
}

// Both modes pull alike, each from a buffer of its own.
inline pull(buffer) {
  WHEN(RUNS(ANNOUNCE), WHEN(uses_barrier[rank], stage(buffer)); WHEN(block == 0, post()));
  WHEN(RUNS(TRANSFER), receive(); read(buffer, EPOCH); signal_done());
  WHEN(RUNS(FINISH) && block == 0, await_done())
}

inline combine_push() {
  WHEN(RUNS(ANNOUNCE) && block == 0, post());
  WHEN(RUNS(TRANSFER), receive(); read_inputs(); write(landing); signal_done());
  WHEN(RUNS(FINISH), await_done(); read(landing, EPOCH))
}

inline ll_dispatch() {
  WHEN(RUNS(ANNOUNCE) && block == 0, post());
  WHEN(RUNS(TRANSFER), WHEN(SLOTS_IN_USE, receive()); write(slots); signal_done());
  WHEN(RUNS(FINISH) && block == 0, receive(); await_done(); read(slots, EPOCH))
}

inline send_routes() { WHEN(block == 0, inbox[INBOX].from[rank] = EPOCH) }
inline read_routes() { d_step { EACH(RANKS, assert(inbox[INBOX].from[i] == EPOCH)) } }

inline ll_dispatch_by_expert() {
  WHEN(RUNS(ANNOUNCE), WHEN(block == LAST_BLOCK, post()));
  WHEN(RUNS(TRANSFER), read_inputs(); send_routes(); write(outbox[OUTBOX]); signal_done());
  WHEN(RUNS(FINISH), receive(); await_done(); read_routes(); read(outbox[OUTBOX], EPOCH))
}

inline ll_combine_push() {
  WHEN(RUNS(ANNOUNCE) && block == 0, post());
  WHEN(RUNS(TRANSFER), read_inputs(); write(ll_landing[LANDING]); signal_done());
  WHEN(RUNS(FINISH), receive(); await_done(); read(ll_landing[LANDING], EPOCH))
}

// The overlapped combine, of op_kernel/layer/return_routes.hip. Its rows are pushed by the second
// GEMM, which waits for nothing: over both of combine's buffers on every rank, or in the low-latency
// mode over the one that ll_combine pulls from. Here either mode spoils all three.
inline return_routes() {
  fill(landing, EPOCH);
  d_step { EACH(WORDS, combine_x.word[i] = 0; ll_combine_x.word[i] = 0) }
}

inline await_routes() {
  WHEN(RUNS(ANNOUNCE) && block == 0, post());
#ifndef NO_WAIT_FOR_ROUTES
  WHEN(RUNS(TRANSFER) && block == 0, receive())
#endif
}

// A block may start at any time after its launch, even when the others have ended.
proctype Block(byte rank; byte block) {
  // Copies, since Spin need not interleave the tests of locals.
  mtype my_op;
  byte my_steps;
  do
  :: d_step { (running[rank] >> block & 1) != 0 -> my_op = OP; my_steps = steps[rank] }
     if
     :: my_op == kNotifyDispatch -> notify_dispatch()
     :: my_op == kDispatch -> dispatch()
     :: my_op == kCombinePull -> pull(combine_x)
     :: my_op == kCombinePush -> combine_push()
     :: my_op == kLlDispatch -> ll_dispatch()
     :: my_op == kLlDispatchByExpert -> ll_dispatch_by_expert()
     :: my_op == kLlCombinePull -> pull(ll_combine_x)
     :: my_op == kLlCombinePush -> ll_combine_push()
     :: my_op == kAwaitRoutes -> await_routes()
     :: my_op == kDispatchRoutes -> dispatch_routes()
     :: my_op == kFirstPart -> send_rows(recv_x)
     :: my_op == kSecondPart -> send_rows(late_rows)
     fi;
     d_step { running[rank] = running[rank] ^ 1 << block; my_op = 0; my_steps = 0 }
  od
}

// The caller

// The first rank to reach a call chooses it for all.
inline choose_call() {
  if
  :: OP = kNotifyDispatch
  :: OP = kDispatch
  :: OP = kCombinePull
  :: OP = kCombinePush
  :: OP = kLlDispatch
  :: OP = kLlDispatchByExpert
  :: OP = kLlCombinePull
  :: OP = kLlCombinePush
  :: MAY_RETURN_ROUTES -> OP = kAwaitRoutes
  :: OP = FIRST_OF_A_LAYER
  fi;
  WHEN(due[rank] != 0, OP = due[rank]);
  if
#ifndef APART
  :: blocks[EPOCH] = 1
#endif
  :: blocks[EPOCH] = BLOCKS
  fi
}

// Each rank has its own choice of writing the buffer that origins pull, or having it staged.
inline choose_own_way() {
  if
  :: OP == kCombinePull -> fill(combine_x, EPOCH)
  :: OP == kLlCombinePull -> fill(ll_combine_x, EPOCH)
  :: OP == kCombinePull || OP == kLlCombinePull -> uses_barrier[rank] = true
  :: else
  fi
}

inline launch(some) {
  steps[rank] = some;
  running[rank] = (1 << blocks[EPOCH]) - 1;
  running[rank] == 0;
  steps[rank] = 0
}

// The first part's experts run beside the sending half. The receiving half is not made to follow it.
inline second_part() {
  steps[rank] = ANNOUNCE | TRANSFER;
  running[rank] = (1 << blocks[EPOCH]) - 1;
  read(recv_x, last_dispatch[rank]);
#ifndef NO_WAIT_FOR_PART
  receive();
  await_done();
#endif
  read(late_rows, EPOCH);
  running[rank] == 0;
  steps[rank] = 0
}

inline whole_call() {
#ifdef APART
  launch(ANNOUNCE);
  launch(TRANSFER);
  launch(FINISH)
#else
  launch(ANNOUNCE | TRANSFER | FINISH)
#endif
}

inline age(value) { WHEN(value > 0, value--) }

inline count_from_the_slowest() {
  for (i : 0 .. RANKS - 1) {
    age(epoch[i]);
    age(last_dispatch[i]);
    age(mailbox[0].from[i]);
    age(mailbox[1].from[i]);
    age(inbox[0].from[i]);
    age(inbox[1].from[i])
  }
  for (i : 0 .. WORDS - 1) {
    age(done_flags.word[i]);
    age(barriers.word[i]);
    age(recv_x.word[i]);
    age(late_rows.word[i]);
    age(combine_x.word[i]);
    age(landing.word[i]);
    age(slots.word[i]);
    age(outbox[0].word[i]);
    age(outbox[1].word[i]);
    age(ll_combine_x.word[i]);
    age(ll_landing[0].word[i]);
    age(ll_landing[1].word[i])
  }
  op[1] = op[2];
  op[2] = 0;
  blocks[1] = blocks[2];
  blocks[2] = 0;
  odd = !odd
}

#define PAST_FIRST(r) (epoch[r] > 1)

inline end_call() {
  d_step {
    WHEN(OP == kDispatch || OP == kFirstPart, last_dispatch[rank] = EPOCH);
    if
    :: OP == kDispatchRoutes -> due[rank] = kFirstPart
    :: OP == kFirstPart -> due[rank] = kSecondPart
    :: OP == kSecondPart -> due[rank] = kAwaitRoutes
    :: else -> due[rank] = 0
    fi;
    follows_dispatch[rank] = (OP == kDispatch || OP == kLlDispatchByExpert);
    follows_ll_dispatch[rank] = (OP == kLlDispatch);
    uses_barrier[rank] = false;
    // Outside a combine, the caller may write anything to these.
    fill(combine_x, 0);
    fill(ll_combine_x, 0);
    EPOCH++;
    WHEN(ALL(PAST_FIRST), count_from_the_slowest());
    assert(EPOCH <= 2)
  }
}

proctype Caller(byte rank) {
  do
  :: atomic {
       // The last moment at which views of the window are sure to hold.
       WHEN(due[rank] != kFirstPart, read(recv_x, last_dispatch[rank]));
       WHEN(due[rank] == kAwaitRoutes, read(late_rows, EPOCH - 1));
       read_inputs();

       WHEN(OP == 0, choose_call());
       choose_own_way();
       WHEN(OP == kAwaitRoutes, return_routes());
       if
       :: OP == kSecondPart -> second_part()
       :: else -> whole_call()
       fi;
       WHEN(OP == kAwaitRoutes, read(landing, EPOCH));
       end_call()
     }
  od
}

init {
  byte rank, block;
  atomic {
    for (rank : 0 .. RANKS - 1) {
      run Caller(rank);
      for (block : 0 .. BLOCKS - 1) { run Block(rank, block) }
    }
  }
}
