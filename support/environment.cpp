#include "stepgraph/support/environment.h"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include <fmt/format.h>
#include <unistd.h>

#include "stepgraph/support/error.h"

namespace stepgraph {
namespace {

std::optional<std::string> text(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> count(const char* name) {
  const std::optional<std::string> value = text(name);
  if (!value) return std::nullopt;
  int number = 0;
  const char* end = value->data() + value->size();
  const auto [stop, error] = std::from_chars(value->data(), end, number);
  if (error != std::errc() || stop != end || number < 0) {
    throw InputError(
        fmt::format("{} is \"{}\". Set it to a whole number, 0 or more.", name, *value));
  }
  return number;
}

bool is_on(const char* name) {
  const std::string value = text(name).value_or("0");
  if (value != "0" && value != "1") {
    throw InputError(fmt::format("{} is \"{}\". Set it to 1 or 0.", name, value));
  }
  return value == "1";
}

std::optional<std::filesystem::path> find_cache_folder() {
  if (auto folder = text("STEPGRAPH_CACHE")) return *folder;
  if (auto folder = text("XDG_CACHE_HOME")) return std::filesystem::path(*folder) / "stepgraph";
  if (auto home = text("HOME")) return std::filesystem::path(*home) / ".cache" / "stepgraph";
  return std::nullopt;
}

}  // namespace

Environment Environment::read() {
  return {
      .data_folder = text("STEPGRAPH_DATA"),
      .cache_folder = find_cache_folder(),
      .dump_folder = text("STEPGRAPH_DUMP"),
      .timing = is_on("STEPGRAPH_TIMING"),
      .share_gpu = is_on("STEPGRAPH_SHARE_GPU") || text("NCCL_HOSTID").has_value(),
      .rank = count("RANK"),
      .world_size = count("WORLD_SIZE").value_or(1),
      .local_rank = count("LOCAL_RANK").value_or(0),
      .local_world_size = count("LOCAL_WORLD_SIZE").value_or(1),
      .master_address = text("MASTER_ADDR").value_or(""),
      .master_port = count("MASTER_PORT"),
      .agent_store = text("TORCHELASTIC_USE_AGENT_STORE") == "True",
      .restart_count = count("TORCHELASTIC_RESTART_COUNT").value_or(0),
      .run_id = text("TORCHELASTIC_RUN_ID").value_or(""),
  };
}

std::map<std::string, std::string> inherited_variables() {
  std::map<std::string, std::string> variables;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view line(*entry);
    const size_t equals = line.find('=');
    if (equals == std::string_view::npos) continue;
    variables.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  return variables;
}

void set_variable_default(const std::string& name, const std::string& value) {
  if (!text(name.c_str())) setenv(name.c_str(), value.c_str(), 1);
}

}  // namespace stepgraph
