#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

namespace stepgraph {

/// A child process. It is killed when this object, or the thread that made it, ends.
class Process {
 public:
  /// A process that signal N ended has this exit code plus N, as in a shell.
  static constexpr int signal_base = 128;

  /// Output goes to `log` if there is one. Throws InputError if the program cannot be started.
  Process(std::vector<std::string> argv, const std::map<std::string, std::string>& variables,
          const std::optional<std::filesystem::path>& log);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// Nothing while it runs.
  std::optional<int> exit_code();

  void signal(int number) const;

 private:
  void reap(int flags);

  pid_t pid_ = -1;
  std::optional<int> exit_code_;
};

/// Whether this process ignores a signal, as it does SIGHUP under nohup.
bool is_ignored(int signal);

}  // namespace stepgraph
