#include "op_host/exchange/trace.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <iomanip>
#include <mutex>
#include <set>
#include <span>
#include <sstream>
#include <system_error>
#include <utility>
#include <vector>

#include "op_host/exchange/faults.h"
#include "op_host/exchange/private_stream.h"

namespace tilemoe {
namespace {

constexpr size_t kRingBytes = 32 << 20;
constexpr size_t kMaxCalls = 1024;

// Viewers read times as doubles, which cannot hold the nanoseconds since 1970.
constexpr uint64_t kClockMask = (uint64_t{1} << 50) - 1;

// Perfetto takes thread 0 for the thread with its process's number, so no block may have either.
constexpr int32_t kFirstThread = 1000;

// The file is a JSON array after every write: events go in before its last line.
constexpr std::string_view kHead = R"([{"ph":"M","name":"tilemoe","pid":0})";
constexpr std::string_view kTail = "\n]\n";

struct Live {
  std::mutex mutex;
  std::set<Trace*> traces;
  std::set<std::string> paths;  // Those that this process has begun.
};

Live& live() {
  static auto& instance = *new Live;
  return instance;
}

// A trace file, locked against the ranks of other processes. Failures are std::system_errors.
class TraceFile {
 public:
  explicit TraceFile(const std::string& path)
      : file_(checked(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666))) {}
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile() { close(file_); }

  // Adds the events, or with `anew` puts them in place of those that are there.
  void add(std::string_view events, bool anew) const {
    checked(flock(file_, LOCK_EX));
    off_t end = checked(lseek(file_, 0, SEEK_END)) - std::ssize(kTail);
    if (anew || end < std::ssize(kHead)) {  // Or someone has removed or emptied the file.
      replace_from(0, kHead);
      end = std::ssize(kHead);
    }
    try {
      replace_from(end, events);
    } catch (const std::system_error&) {
      replace_from(end, "");  // On a full disk, the other ranks' events stay readable.
      throw;
    }
  }

 private:
  template <typename Result>
  static Result checked(Result result) {
    if (result < 0) throw std::system_error(errno, std::generic_category());
    return result;
  }

  void replace_from(off_t offset, std::string_view events) const {
    const std::string text = concat(events, kTail);
    for (std::string_view left = text; !left.empty();) {
      const ssize_t written = checked(pwrite(file_, left.data(), left.size(), offset));
      left.remove_prefix(written);
      offset += written;
    }
    // A device such as /dev/null cannot be cut, and has nothing past the end.
    if (lseek(file_, 0, SEEK_END) > offset) checked(ftruncate(file_, offset));
  }

  int file_;
};

std::string activity(int32_t mark, int32_t ranks) {
  constexpr std::array<const char*, kGotHeader> kNames{
      "start",       "lay out tokens", "copy into the window", "post headers", "move rows",
      "signal done", "finish"};
  if (mark < kGotHeader) return kNames[mark];
  const int32_t peer = (mark - kGotHeader) % ranks;
  return concat("wait for rank ", peer, mark < kGotHeader + ranks ? " to start" : " to finish");
}

class EventWriter {
 public:
  EventWriter(int32_t rank, int32_t ranks) : rank_(rank), ranks_(ranks) {
    out_ << std::fixed << std::setprecision(3);
    label("process_name", 0, concat("rank ", rank));
  }

  // One slice for the call, and within it one from each mark to the next.
  void add(int32_t block, std::span<const TraceMark> marks) {
    const TraceMark& start = marks[kStarted];
    std::vector<std::pair<uint64_t, int32_t>> times;
    for (int32_t i = kStarted + 1; i < std::ssize(marks); ++i) {
      if (marks[i].epoch == start.epoch && marks[i].ns != 0)
        times.emplace_back(std::max(marks[i].ns, start.ns), i);
    }
    std::ranges::sort(times);
    if (labelled_.insert(block).second) label("thread_name", block, concat("block ", block));

    slice(collective_name(start.op), block, start.epoch, start.ns,
          times.empty() ? start.ns : times.back().first);
    uint64_t previous = start.ns;
    for (const auto& [ns, mark] : times) {
      if (ns > previous) slice(activity(mark, ranks_), block, start.epoch, previous, ns);
      previous = ns;
    }
  }

  std::string text() const { return out_.str(); }

 private:
  void event(char phase, const std::string& name, int32_t block) {
    out_ << ",\n"
         << R"({"ph":")" << phase << R"(","name":")" << name << R"(","pid":)" << rank_
         << R"(,"tid":)" << kFirstThread + block;
  }

  void label(const char* what, int32_t block, const std::string& name) {
    event('M', what, block);
    out_ << R"(,"args":{"name":")" << name << R"("}})";
  }

  void slice(const std::string& name, int32_t block, uint32_t epoch, uint64_t begin, uint64_t end) {
    event('X', name, block);
    out_ << R"(,"ts":)" << static_cast<double>(begin & kClockMask) / 1e3 << R"(,"dur":)"
         << static_cast<double>(end - begin) / 1e3 << R"(,"args":{"epoch":)" << epoch << "}}";
  }

  int32_t rank_;
  int32_t ranks_;
  std::set<int32_t> labelled_;
  std::ostringstream out_;
};

}  // namespace

std::unique_ptr<Trace> Trace::start(const Device& device, const GroupShape& shape) {
  const char* path = std::getenv("TILEMOE_TRACE");
  if (path == nullptr || *path == '\0') return nullptr;
  try {
    // The program may change its directory before the events are written.
    return std::make_unique<Trace>(
        std::filesystem::weakly_canonical(std::filesystem::absolute(path)), device, shape);
  } catch (const std::system_error& error) {
    refuse("TILEMOE_TRACE is '", path, "', which cannot be written: ", error.code().message());
  }
}

Trace::Trace(std::string path, const Device& device, const GroupShape& shape)
    : path_(std::move(path)),
      device_(device),
      rank_(shape.rank),
      ring_{nullptr, 1, shape.max_blocks, shape.rank_size} {
  const size_t fitting = kRingBytes / (marks() * sizeof(TraceMark));
  ring_.calls = static_cast<int32_t>(std::bit_floor(std::clamp<size_t>(fitting, 1, kMaxCalls)));
  const std::vector<TraceMark> blank(marks());
  memory_ = device.backend->allocate(device.id.index, marks() * sizeof(TraceMark));
  ring_.marks = reinterpret_cast<TraceMark*>(memory_.get());
  PrivateStream(device).copy(ring_.marks, blank.data(), marks() * sizeof(TraceMark));

  // Making a group is collective, so every rank begins the file before any rank adds to it.
  const std::scoped_lock lock(live().mutex);
  TraceFile(path_).add("", !live().paths.contains(path_));
  // Registered after the device runtime has started, this runs before it stops.
  if (live().paths.empty()) std::atexit(&Trace::save_all);
  live().paths.insert(path_);
  live().traces.insert(this);
}

Trace::~Trace() {
  const std::scoped_lock lock(live().mutex);
  if (live().traces.erase(this) > 0) save_quietly();
}

void Trace::save_all() {
  const std::scoped_lock lock(live().mutex);
  for (Trace* trace : std::exchange(live().traces, {})) trace->save_quietly();
}

size_t Trace::marks() const {
  return static_cast<size_t>(ring_.calls) * ring_.blocks * ring_.marks_per_block();
}

void Trace::save() {
  std::vector<TraceMark> all(marks());
  PrivateStream(device_).copy(all.data(), ring_.marks, all.size() * sizeof(TraceMark));
  EventWriter writer(rank_, ring_.ranks);
  uint64_t latest = saved_ns_;
  for (int32_t call = 0; call < ring_.calls; ++call) {
    for (int32_t block = 0; block < ring_.blocks; ++block) {
      const auto own =
          std::span(all).subspan(ring_.index(call, block, kStarted, 0), ring_.marks_per_block());
      if (own[kStarted].ns > saved_ns_) writer.add(block, own);
      latest = std::max(latest, own[kStarted].ns);
    }
  }
  if (latest == saved_ns_) return;
  try {
    TraceFile(path_).add(writer.text(), false);
  } catch (const std::system_error& error) {
    fail(Status::kRuntime, "rank ", rank_, "'s trace cannot be written to '", path_,
         "': ", error.code().message());
  }
  saved_ns_ = latest;
}

void Trace::save_quietly() noexcept try {
  save();
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no caller left to tell.
}

}  // namespace tilemoe
