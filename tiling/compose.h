// Makes an op out of other ops. Each call is checked, and its outputs are inferred, by the callee's
// own definition, and its launches join the caller's plan.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tiling/plan.h"
#include "tiling/value.h"

namespace tilemoe {

struct NamedValue {
  std::string_view name;
  Value value;
};

// An attribute's value. A choice is its text, or the caller's own choice of the same text.
struct NamedAttr {
  struct OwnChoice {
    int32_t number;
  };

  template <std::integral Integer>
  NamedAttr(std::string_view name, Integer value)
      : name(name), value(static_cast<int64_t>(value)) {}
  template <class Choice>
    requires std::is_enum_v<Choice>
  NamedAttr(std::string_view name, Choice value)
      : name(name), value(OwnChoice{static_cast<int32_t>(value)}) {}
  NamedAttr(std::string_view name, DType value) : name(name), value(static_cast<int64_t>(value)) {}
  NamedAttr(std::string_view name, double value) : name(name), value(value) {}
  NamedAttr(std::string_view name, const char* value) : name(name), value(value) {}

  std::string_view name;
  std::variant<int64_t, double, const char*, OwnChoice> value;
};

// The name of a tensor that no definition lists, because only another op can be trusted with it.
inline constexpr std::string_view kUnlisted = "unlisted";

using NamedValues = std::vector<NamedValue>;
using NamedAttrs = std::vector<NamedAttr>;

// Joins two lists of arguments.
template <class Named>
std::vector<Named> operator|(std::vector<Named> first, const std::vector<Named>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Runs `work`, and puts `part` before the message of any error, since a callee names the caller's
// tensors by its own names.
template <class Work>
auto blaming(std::string_view part, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.status(), part, ": ", error.what());
  }
}

// A call's outputs. One that the call lacks is absent.
struct Outputs {
  NamedValues values;

  const Value& operator[](std::string_view name) const;
};

// What composing needs of the definitions, which op_host holds.
class Definitions {
 public:
  struct Planned {
    Plan::Appended call;
    Outputs outputs;
  };

  // A tensor of the op that is being tiled.
  virtual Value argument(int32_t tensor) const = 0;

  // What its caller gave as kUnlisted, in the workspace. It is absent in a user's call.
  virtual Value unlisted() const = 0;

  // A call of the op that is being tiled, on all its own tensors, with no plan yet.
  virtual Plan::Appended itself() const = 0;

  // Tiles a call for `caller`'s platform and group. The outputs that `tensors` do not place are
  // added to `workspace`, and the callee's own scratch follows them without being added.
  virtual Planned plan(std::string_view op, const NamedValues& tensors, const NamedAttrs& attrs,
                       int32_t key, const Plan& caller, Arena& workspace) const = 0;

 protected:
  ~Definitions() = default;
};

// The workspace is a stack. Values stay until they are released, while a callee's own scratch is
// reused as soon as the call is over.
class Composer {
 public:
  explicit Composer(Plan& plan) : plan_(plan), live_(plan.workspace) {}

  Plan& plan() const { return plan_; }

  // Absent if the call lacks it. An output of a later version may still be null at launch.
  Value argument(int32_t tensor) const { return plan_.definitions->argument(tensor); }

  Value scratch(DType dtype, std::initializer_list<int64_t> shape);

  template <class T>
  static Value in_window(Region<T> region, DType dtype, std::initializer_list<int64_t> shape) {
    return Value::dense(Value::Home::kWindow, region.offset, dtype, shape);
  }

  // `tensors` are inputs, and outputs that have a place already. Attributes that are left out take
  // their defaults. A callee that has a group gets the caller's.
  Outputs call(std::string_view op, const NamedValues& tensors, const NamedAttrs& attrs = {},
               int32_t key = kAnyKey);

  // Runs `body`, and then releases the values that it made.
  template <class Body>
  void scope(Body body) {
    const Arena before = live_;
    body();
    live_ = before;
  }

  // Makes the launches and calls of `body(composer)` `rounds` times over. Its values are released,
  // and its own launches read `context.round`.
  template <class Body>
  void repeat(int32_t rounds, Body body) {
    const auto inner = std::make_shared<Plan>(plan_.platform, plan_.group, plan_.key(), true);
    inner->definitions = plan_.definitions;
    inner->workspace = live_;
    inner->rounds = rounds;
    Composer composer(*inner);
    body(composer);
    inner->definitions = nullptr;
    inner->group = nullptr;
    Plan::Appended call = plan_.definitions->itself();
    call.plan = inner;
    plan_.append(std::move(call));
  }

  // The launches of `side` get a stream of their own beside those of `main`, where
  // Launcher::forks() says so. Otherwise they come first. A plan can do this once, and `side` must
  // wait for no peer.
  template <class Side, class Main>
  void beside(Side side, Main main) {
    plan_.branch.begin = plan_.item_count();
    side();
    plan_.branch.end = plan_.item_count();
    live_ = plan_.workspace;
    main();
    plan_.branch.join = plan_.item_count();
  }

 private:
  Plan& plan_;
  Arena live_;
};

}  // namespace tilemoe
