#include "stepgraph/support/files.h"

#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace stepgraph {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& path, int cause = errno) {
  const bool full = cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
  throw Error(fmt::format("Cannot write {}: {}. {}", path.string(),
                          std::generic_category().message(cause),
                          full ? "Make room there." : "Check the folder and its permissions."));
}

}  // namespace

MappedFile::MappedFile(const fs::path& path, const Location& named_at) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  std::string fault;
  if (file < 0 || fstat(file, &status) != 0) {
    fault = std::generic_category().message(errno);
  } else if (!S_ISREG(status.st_mode)) {
    fault = "it is not a plain file";
  } else if (status.st_size > 0) {
    void* const start = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file, 0);
    if (start == MAP_FAILED) {
      fault = std::generic_category().message(errno);
    } else {
      bytes_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};
    }
  }
  if (file >= 0) close(file);
  if (fault.empty()) return;
  throw InputError(named_at, fmt::format("cannot read {}: {}.", path.string(), fault));
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

OutputFile::OutputFile(fs::path path, Mode mode)
    : path_(std::move(path)),
      file_(open(path_.c_str(),
                 O_WRONLY | O_CREAT | O_CLOEXEC | (mode == Mode::append ? O_APPEND : O_TRUNC),
                 0666)) {
  if (file_ < 0) fail_to_write(path_);
}

OutputFile::~OutputFile() {
  close(file_);
}

void OutputFile::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(path_);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void OutputFile::sync() const {
  if (fsync(file_) != 0) fail_to_write(path_);
}

// Some network file systems have no locks, and nothing can be found out there.
bool OutputFile::try_lock() const {
  return flock(file_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void sync_folder(const fs::path& folder) {
  const int file = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (file < 0) fail_to_write(folder);
  const int cause = fsync(file) == 0 ? 0 : errno;
  close(file);
  if (cause != 0 && cause != EINVAL) fail_to_write(folder, cause);  // not every kind can
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  const fs::path draft = path.string() + ".partial";
  try {
    const OutputFile file(draft);
    file.write(bytes);
    file.sync();
    if (rename(draft.c_str(), path.c_str()) != 0) fail_to_write(path);
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

}  // namespace stepgraph
