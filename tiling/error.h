// The one exception type. It never leaves the C API, which turns it into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace tilemoe {

// Mirrors tilemoeStatus.
enum class Status {
  kSuccess,
  kInvalidArgument,
  kInvalidDefinition,
  kUnavailable,
  kRuntime,
  kTimeout,
  kMismatch,
  kInvalidData,
  kInterrupted,
};

class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  Status status() const { return status_; }

 private:
  Status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(Status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

// Rejects a caller's argument. While an op is planned, its name is put before the message.
template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  fail(Status::kInvalidArgument, parts...);
}

// "a, b, c", each item as `text` renders it.
template <class Range, class Text>
std::string join(const Range& items, Text text, const char* separator = ", ") {
  std::string joined;
  const char* before = "";
  for (const auto& item : items) {
    joined += concat(before, text(item));
    before = separator;
  }
  return joined;
}

template <class Range>
std::string join(const Range& items) {
  return join(items, [](const auto& item) { return item; });
}

}  // namespace tilemoe
