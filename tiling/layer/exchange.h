// The routed experts behind an exchange. The host needs no count, so all sizes follow from the
// bound.
#pragma once

#include <cstdint>

#include "tiling/layer/experts.h"
#include "tiling/layer/routes.h"

namespace tilemoe::ops::moe_layer {

// Scratch for every route that could arrive.
inline constexpr int64_t kWorstCase = INT32_MAX;

class Exchange {
 public:
  // In the normal mode, scratch holds `capacity` routes at a time, or what 64 rounds need.
  Exchange(Composer& composer, const Call& call, int64_t capacity);

  bool is_low_latency() const { return bound_ <= group_.ll_max_tokens; }

  // What a rank receives under even routing.
  int64_t expected_routes() const { return expected(bound_, call_.T, call_.choices); }

  // Whether run() needs the routes' slots.
  bool returns_routes(int64_t topk) const {
    return call_.invariant && topk > 1 && !is_low_latency();
  }

  // Whether that takes a round trip for each choice, which is left to the caller.
  bool lacks_landing(int64_t topk) const { return returns_routes(topk) && passes(topk) >= topk; }

  // The tokens whose routes return together, and so have different slots.
  int64_t pass_tokens() const;

  void run(const Tokens& tokens, const Routes& routes, const Value& y) const;

 private:
  struct Received;

  bool one_node() const { return group_.node_size == group_.rank_size; }
  // With no bound, whole frames could be far larger than the batch, so an eager call waits instead.
  bool is_exact() const { return call_.token_bound == 0 && !one_node(); }
  int64_t row_bytes() const { return call_.D * itemsize(call_.Row); }
  int64_t most_rows(int64_t bound, int64_t own) const {
    return (call_.rank_size - 1) * bound + own;
  }
  int64_t expected(int64_t bound, int64_t own, int64_t topk) const;
  int64_t passes(int64_t topk) const;
  NamedValues sent(const Tokens& tokens, const Routes& routes) const;
  NamedAttrs agreed() const;

  template <class T>
  Value in_window(const Buffer<T>& buffer, DType dtype,
                  std::initializer_list<int64_t> shape) const {
    return one_node() ? Composer::in_window(buffer, dtype, shape) : c_.scratch(dtype, shape);
  }

  void by_expert(const Tokens& tokens, const Routes& routes, int64_t bound, const Value& y) const;
  void by_rank(const Tokens& tokens, const Routes& routes, int64_t bound, const Value& y) const;
  void between_nodes(const Tokens& tokens, const Routes& routes, const Value& y) const;
  void by_route(const Tokens& tokens, const Routes& routes, int64_t bound, const Value& y) const;
  Received dispatch(const Tokens& tokens, const Routes& routes, int64_t bound, bool weighted) const;

  template <class Return>
  void in_rounds(const Received& received, Return return_rows) const;

  Composer& c_;
  const Call& call_;
  const GroupShape& group_;
  const WindowLayout window_;
  const Experts experts_;
  const int64_t bound_;
  const int64_t capacity_;
};

}  // namespace tilemoe::ops::moe_layer
