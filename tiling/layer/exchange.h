// The routed experts behind an exchange. The host needs no count, so all sizes follow from the
// bound.
#pragma once

#include <cstdint>

#include "tiling/layer/experts.h"
#include "tiling/layer/landing.h"
#include "tiling/layer/routes.h"

namespace tilemoe::ops::moe_layer {

// Scratch for every route that could arrive.
inline constexpr int64_t kWorstCase = INT32_MAX;

class Exchange {
 public:
  // In the normal mode, scratch holds `capacity` routes at a time, or what 64 rounds need.
  Exchange(Composer& composer, const Call& call, int64_t capacity);

  bool is_low_latency() const { return bound_ <= group_.ll_max_tokens; }

  // Whether rows arrive by expert, as in the low-latency mode. Then `capacity` is of no use.
  bool is_by_expert() const {
    return is_low_latency() ||
           (!one_node() && call_.invariant && call_.choices > 1 && !call_.weight_on_input);
  }

  // What a rank receives under even routing.
  int64_t expected_routes() const { return expected(bound_, call_.T, call_.choices); }

  // Whether the second GEMM sends each route's row home. run() then needs routes that are dense, in
  // the workspace.
  bool returns_routes(int64_t topk) const;

  void run(const Tokens& tokens, const Routes& routes, const Value& y) const;

 private:
  struct Received;
  struct Batch;

  bool one_node() const { return group_.node_size == group_.rank_size; }
  // With no bound, whole frames could be far larger than the batch, so an eager call waits instead.
  bool is_exact() const { return call_.token_bound == 0 && !one_node(); }
  int64_t row_bytes() const { return call_.D * itemsize(call_.Row); }
  int64_t most_rows(int64_t bound, int64_t own) const {
    return (call_.rank_size - 1) * bound + own;
  }
  int64_t expected(int64_t bound, int64_t own, int64_t topk) const;
  bool holds_worst(int64_t rows, int64_t topk) const { return capacity_ >= rows * topk; }
  int64_t passes(int64_t topk) const;
  NamedValues sent(const Tokens& tokens, const Routes& routes) const;
  NamedAttrs agreed() const;

  template <class T>
  Value in_window(const Buffer<T>& buffer, DType dtype,
                  std::initializer_list<int64_t> shape) const {
    return one_node() ? Composer::in_window(buffer, dtype, shape) : c_.scratch(dtype, shape);
  }

  void choose_way(const Tokens& tokens, const Routes& routes, const Value& y) const;
  void by_expert(const Tokens& tokens, const Routes& routes, int64_t bound, const Value& y) const;
  void by_rank(const Tokens& tokens, const Routes& routes, int64_t bound, const Value& y) const;
  void between_nodes(const Tokens& tokens, const Routes& routes, const Value& y) const;
  void by_route(const Tokens& tokens, const Routes& routes, int64_t bound, const Value& y) const;
  void return_routes(Composer& c, const Received& received, const Landing& landing,
                     Range experts) const;
  Received dispatch(const Tokens& tokens, const Routes& routes, int64_t bound, bool weighted) const;
  Received dispatch_routes(const Tokens& tokens, const Routes& routes, int64_t bound) const;
  void by_slot(const Tokens& tokens, const Routes& routes, const Value& y) const;
  Outputs dispatch_by_expert(const Tokens& tokens, const Routes& routes, int64_t bound) const;

  template <class Run>
  void in_rounds(const Received& received, Run run) const;

  Composer& c_;
  const Call& call_;
  const GroupShape& group_;
  const WindowLayout window_;
  const Experts experts_;
  const int64_t bound_;
  const int64_t capacity_;
};

}  // namespace tilemoe::ops::moe_layer
