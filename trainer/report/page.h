#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "stepgraph/graphs/plan/timeline.h"
#include "stepgraph/trainer/report/history.h"

namespace stepgraph::report {

struct Page {
  std::string title;
  std::string subtitle;
  std::vector<std::pair<std::string, int64_t>> memory;  ///< the plan's bytes, by use
  Timeline timeline;
  Histogram step_us;
  std::map<std::string, std::string> kinds;  ///< of the layers, by their paths
};

/// One file that needs no network. Whatever the names in it are, they stay text.
std::string to_html(const Page& page, const History& history);

/// page.html, which the build embeds.
std::string_view page_template();

}  // namespace stepgraph::report
