#include "stepgraph/collectives/rendezvous/process.h"

#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

bool send_output_to(const char* log) {
  const int file = open(log, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
  return file >= 0 && dup2(file, STDOUT_FILENO) >= 0 && dup2(file, STDERR_FILENO) >= 0;
}

// Runs between fork and exec in a program with threads, so it must not allocate.
[[noreturn]] void become(char* const* argv, char* const* variables, const char* log, pid_t parent,
                         int error_pipe) {
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
      (log == nullptr || send_output_to(log))) {
    execvpe(argv[0], argv, variables);
  }
  const int error = errno;
  [[maybe_unused]] const ssize_t written = write(error_pipe, &error, sizeof(error));
  _exit(1);
}

}  // namespace

Process::Process(std::vector<std::string> argv, const std::map<std::string, std::string>& variables,
                 const std::optional<std::filesystem::path>& log) {
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  const std::vector<char*> arguments = pointers_to(argv);
  const std::vector<char*> environment = pointers_to(entries);
  const auto failure = [&](int error) {
    return fmt::format("Cannot start \"{}\"{}: {}.", argv[0],
                       log ? " with its output in " + log->string() : "",
                       std::generic_category().message(error));
  };

  std::array<int, 2> error_pipe{};  // a successful exec closes it with nothing written
  if (pipe2(error_pipe.data(), O_CLOEXEC) != 0) throw Error(failure(errno));
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ == 0) {
    become(arguments.data(), environment.data(), log ? log->c_str() : nullptr, parent,
           error_pipe[1]);
  }
  int error = pid_ < 0 ? errno : 0;
  close(error_pipe[1]);
  while (read(error_pipe[0], &error, sizeof(error)) < 0 && errno == EINTR) {
  }
  close(error_pipe[0]);
  if (pid_ < 0) throw Error(failure(error));
  if (error != 0) {
    reap(0);
    throw InputError(failure(error));
  }
}

Process::~Process() {
  signal(SIGKILL);
  reap(0);
}

std::optional<int> Process::exit_code() {
  reap(WNOHANG);
  return exit_code_;
}

void Process::signal(int number) const {
  if (!exit_code_) kill(pid_, number);  // until it is reaped, the id cannot be another's
}

void Process::reap(int flags) {
  while (!exit_code_) {
    int status = 0;
    const pid_t ended = waitpid(pid_, &status, flags);
    if (ended == 0) return;
    if (ended > 0) {
      exit_code_ = WIFEXITED(status) ? WEXITSTATUS(status) : signal_base + WTERMSIG(status);
    } else if (errno != EINTR) {
      exit_code_ = 1;  // reaped elsewhere, so its success cannot be assumed
    }
  }
}

bool is_ignored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

}  // namespace stepgraph
