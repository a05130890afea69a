// Host memory that processes on a node share, for the twin's windows and for a group's rendezvous.
//
// It is an anonymous file that peers open through its owner's /proc entry. It has no name to leave
// behind: the kernel frees it with its last mapping, however the processes end.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "tiling/error.h"
#include "tiling/runtime/backend.h"

namespace tilemoe {

class SharedFile {
 public:
  // The memory is zeroed. `name` is only what /proc shows.
  static Memory create(const char* name, size_t bytes, WindowHandle& handle) {
    const std::shared_ptr<SharedFile> file = make(name, bytes, handle);
    return file->map(bytes, file);
  }

  static Memory open(size_t bytes, const WindowHandle& handle) {
    return find(handle)->map(bytes, nullptr);
  }

  // The same, for a file that is only locked and never mapped.
  static std::shared_ptr<SharedFile> make(const char* name, size_t bytes, WindowHandle& handle) {
    auto file = std::make_shared<SharedFile>(memfd_create(name, MFD_CLOEXEC), name);
    struct stat status{};
    if (ftruncate(file->descriptor_, static_cast<off_t>(bytes)) != 0 ||
        fstat(file->descriptor_, &status) != 0) {
      fail_with_errno("cannot make ", bytes, " bytes of shared memory");
    }
    const Address address{getpid(), file->descriptor_, status.st_ino};
    std::memcpy(handle.data(), &address, sizeof(address));
    return file;
  }

  static std::shared_ptr<SharedFile> find(const WindowHandle& handle) {
    Address address{};
    std::memcpy(&address, handle.data(), sizeof(address));
    const std::string path = concat("/proc/", address.pid, "/fd/", address.descriptor);
    struct stat status{};
    if (stat(path.c_str(), &status) != 0 || status.st_ino != address.inode) {
      fail(Status::kRuntime, path,
           " is not a peer's shared memory: ranks must share a user and a PID namespace");
    }
    return std::make_shared<SharedFile>(::open(path.c_str(), O_RDWR | O_CLOEXEC), path);
  }

  int descriptor() const { return descriptor_; }

  SharedFile(int descriptor, const std::string& name) : descriptor_(descriptor) {
    if (descriptor < 0) fail_with_errno("cannot open ", name);
  }
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile() { close(descriptor_); }

 private:
  struct Address {
    pid_t pid;
    int descriptor;
    ino_t inode;
  };

  template <class... Parts>
  [[noreturn]] static void fail_with_errno(const Parts&... parts) {
    fail(Status::kRuntime, parts..., ": ", std::generic_category().message(errno));
  }

  // The mapping keeps `owner` open.
  Memory map(size_t bytes, std::shared_ptr<SharedFile> owner) const {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    if (data == MAP_FAILED) fail_with_errno("cannot map ", bytes, " bytes of shared memory");
    return {static_cast<std::byte*>(data),
            [bytes, owner = std::move(owner)](std::byte* mapped) mutable {
              munmap(mapped, bytes);
              owner.reset();
            }};
  }

  int descriptor_;
};

}  // namespace tilemoe
