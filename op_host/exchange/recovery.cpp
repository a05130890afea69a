// A recovery meets twice: the survivors offer fresh windows, and then confirm that they have mapped
// each other's. If one drops out in between, the rest start again. The old windows are never used
// again, so a rank that was only slow can do no harm when it wakes.
#include "op_host/exchange/recovery.h"

#include <algorithm>
#include <vector>

#include "op_host/exchange/host_call.h"
#include "op_host/exchange/message.h"
#include "op_host/exchange/settings.h"

namespace tilemoe {
namespace {

struct Answer {
  Outcome outcome;
  Address window;
};

static_assert(sizeof(Answer) <= Rendezvous::kMaxAnswerBytes);

class Recovery {
 public:
  Recovery(const Membership& member, double wait_s)
      : old_(member.group()), rendezvous_(*member.rendezvous()), wait_s_(wait_s) {}

  std::shared_ptr<Group> run() {
    // A rank that confirms and then dies cannot be mapped. Only the next rendezvous shows why.
    for (bool may_retry = true;;) {
      const RankSet before = rendezvous_.absent();
      const std::shared_ptr<Group> fresh = offer_window();
      const RankSet agreed = rendezvous_.absent();
      meet({.outcome = Outcome::of([&] { connect(*fresh); }), .window = {}},
           std::max(wait_s_, old_->timeout_s()));  // Mapping may be slow.
      if (rendezvous_.absent() != agreed) continue;
      if (first_failure() < 0) return fresh;
      if (!may_retry && agreed == before) throw_failure();
      may_retry = false;
    }
  }

 private:
  std::shared_ptr<Group> offer_window() {
    std::shared_ptr<Group> fresh;
    Answer answer;
    answer.outcome = Outcome::of([&] {
      fresh = std::make_shared<Group>(old_->device(), old_->shape(), old_->placement(),
                                      old_->timeout_s());
      answer.window = Address::offer(*fresh);
    });
    meet(answer, wait_s_);
    throw_failure();
    return fresh;
  }

  void connect(Group& fresh) const {
    std::vector<Memory> windows(answers_.size());
    for (size_t peer = 0; peer < windows.size(); ++peer) {
      if (rendezvous_.absent().contains(peer)) continue;
      const Address& window = answers_[peer].window;
      const Lease::Mapping mapping = window.open_for(fresh);
      if (!mapping.leased) fail(Status::kRuntime, "rank ", peer, " has left, or is out of reach");
      windows[peer] = mapping.window;
      if (window.in_this_process() && windows[peer] != fresh.memory()) fresh.keep(old_);
    }
    fresh.connect(std::move(windows), 0);
  }

  void meet(const Answer& mine, double wait_s) {
    answers_.assign(old_->shape().rank_size, {});
    rendezvous_.gather(std::as_bytes(std::span(&mine, 1)),
                       reinterpret_cast<std::byte*>(answers_.data()), wait_s);
  }

  int32_t first_failure() const {
    for (int32_t rank = 0; rank < std::ssize(answers_); ++rank) {
      if (answers_[rank].outcome.status != Status::kSuccess) return rank;
    }
    return -1;
  }

  // All ranks have the same answers, and so throw the same error.
  void throw_failure() const {
    if (const int32_t rank = first_failure(); rank >= 0) answers_[rank].outcome.check(rank);
  }

  const std::shared_ptr<Group> old_;
  Rendezvous& rendezvous_;
  const double wait_s_;
  std::vector<Answer> answers_;  // From the latest rendezvous; blank for absent ranks.
};

}  // namespace

std::unique_ptr<Membership> recover_group(const Membership& member, double wait_s) {
  Group& old = *member.group();
  if (!(wait_s >= 0 && wait_s <= kMaxTimeoutS))
    refuse("group: wait_s is ", wait_s, ", but must be a positive number of seconds");
  if (old.rail() != nullptr) refuse("group: one that spans nodes cannot recover; make a new one");
  if (!member.rendezvous()) {
    fail(Status::kUnavailable,
         "group: to recover, a rank must share a user and a PID namespace with rank 0");
  }
  if (find_group(member.name()) != member.group())
    refuse("group: this group has been recovered already; use the fresh one");

  const HostCall call(old, "recover");
  old.retire();
  const std::shared_ptr<Group> fresh =
      Recovery(member, wait_s == 0 ? old.timeout_s() : wait_s).run();
  return std::make_unique<Membership>(fresh, member.name().c_str(), member.rendezvous());
}

}  // namespace tilemoe
