// Rendezvous::gather of op_host/exchange/rendezvous.cpp, in which a look at all seats is one step.
//
// A rank may lose patience at any time, and may pause for any time between two steps. That covers
// being stopped or killed, since nobody ever has to wait. An answer is the number of its round.
//
//   spin -DRANKS=2 -DROUNDS=4 -run rendezvous.pml
//
// NO_SECOND_LOOK trusts what was read without seeing that the verdict still stands, and must make
// the check fail.

typedef Seat {
  byte answered;
  byte proposal[2];  // Sets of ranks have a bit for each.
  byte answer[2]
}

Seat seat[RANKS];
byte verdict;

// For the assertions alone: whom each round's verdict left out.
byte left_out[ROUNDS + 1];

#define VERDICT(round, rank) ((round) * RANKS + (rank))
#define ROUND_OF(verdict) ((verdict) / RANKS)
#define WINNER_OF(verdict) ((verdict) % RANKS)
#define HAS(set, rank) (((set) >> (rank) & 1) != 0)
#define EACH_PEER(action) for (peer : 0 .. RANKS - 1) { action }; peer = 0

// Looks that end in a further wait change nothing, so this is the last.
inline await_verdict() {
  seen = verdict;
  if
  :: ROUND_OF(seen) < round ->
     d_step {
       EACH_PEER(absent = absent | (seat[peer].answered < round) << peer);
       seat[_pid].proposal[round % 2] = absent
     }
     d_step {
       if
       :: verdict == seen -> verdict = VERDICT(round, _pid); left_out[round] = absent
       :: else
       fi;
       seen = verdict;
       absent = 0
     }
  :: else
  fi
}

active [RANKS] proctype Rank() {
  byte round, absent, seen, peer;
  bool wrong;

  for (round : 1 .. ROUNDS) {
    d_step { seat[_pid].answer[round % 2] = round; seat[_pid].answered = round }
    await_verdict();
    d_step { absent = seat[WINNER_OF(seen)].proposal[round % 2]; seen = 0 }
    d_step {
      EACH_PEER(wrong = wrong || !HAS(absent, peer) && seat[peer].answer[round % 2] != round)
    }
    if
#ifndef NO_SECOND_LOOK
    :: ROUND_OF(verdict) != round -> goto too_late
#endif
    :: HAS(absent, _pid) -> goto too_late
    :: else -> assert(absent == left_out[round] && !wrong)
    fi
  }
  goto done;

too_late:
  // No rank gives up while the others still count on it.
  atomic {
    assert(HAS(left_out[ROUND_OF(verdict)], _pid));
    round = 0;
    absent = 0;
    wrong = false
  }
done:
  skip
}
