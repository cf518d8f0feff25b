// Memory that the processes of one user share. It has no name in any file system, so it goes with the last
// process that maps it, however that process ends.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace afd {

class SharedMemory {
 public:
  // Creates it, full of zeros.
  explicit SharedMemory(size_t bytes) : bytes_(bytes), file_{memfd_create("afdep_jax", MFD_CLOEXEC)} {
    if (file_.fd < 0 || fchmod(file_.fd, 0600) || ftruncate(file_.fd, bytes)) raise("create shared memory");
    map(file_.fd);
  }

  // Maps what another one's `path()` names.
  explicit SharedMemory(const std::string& path) {
    const File file{open(path.c_str(), O_RDWR | O_CLOEXEC)};
    struct stat status;
    if (file.fd < 0 || fstat(file.fd, &status)) raise("open a peer's shared memory at " + path);
    bytes_ = status.st_size;
    map(file.fd);
  }

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() { munmap(data_, bytes_); }

  // Only the creator has one. Linux lets no other user follow it.
  std::string path() const { return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_.fd); }
  char* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  struct File {
    int fd = -1;
    ~File() {
      if (fd >= 0) close(fd);
    }
  };

  [[noreturn]] static void raise(const std::string& action) {
    throw std::system_error(errno, std::generic_category(), "could not " + action);
  }

  void map(int fd) {
    void* data = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) raise("map " + std::to_string(bytes_) + " bytes of shared memory");
    data_ = static_cast<char*>(data);
  }

  size_t bytes_ = 0;
  File file_;
  char* data_ = nullptr;
};

}  // namespace afd
