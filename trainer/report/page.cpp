#include "stepgraph/trainer/report/page.h"

#include <nlohmann/json.hpp>

namespace stepgraph::report {
namespace {

using nlohmann::json;

constexpr std::string_view data_mark = "REPORT_DATA";

json timeline_object(const Page& page) {
  const Timeline& timeline = page.timeline;
  json object{{"streams", timeline.streams},
              {"total", timeline.total_us},
              {"reading", timeline.reading_us},
              {"calls", json::array()},
              {"exposed", json::array()}};
  for (const Timeline::Call& call : timeline.calls) {
    const auto kind = page.kinds.find(call.scope);
    object["calls"].push_back({{"title", call.title},
                               {"kind", kind != page.kinds.end() ? kind->second : ""},
                               {"layer", call.scope},
                               {"stream", call.stream},
                               {"start", call.time.start},
                               {"end", call.time.end},
                               {"backward", call.backward},
                               {"collective", call.collective},
                               {"critical", call.critical}});
  }
  for (const auto& [start, end] : timeline.exposed) object["exposed"].push_back({start, end});
  return object;
}

}  // namespace

std::string to_html(const Page& page, const History& history) {
  json data{{"title", page.title},
            {"subtitle", page.subtitle},
            {"memory", page.memory},
            {"timeline", timeline_object(page)},
            {"timed_steps", page.step_us.count()},
            {"series", json::object()}};
  for (int percent = 0; percent <= 100; ++percent) {
    data["percentiles"].push_back(page.step_us.quantile(percent / 100.0));
  }
  for (const auto& [name, series] : history) {
    for (const auto& [step, count, mean, least, most] : series.points()) {
      data["series"][name].push_back({step, mean, least, most});
    }
  }

  const std::string_view frame = page_template();
  const size_t mark = frame.find(data_mark);
  std::string html(frame.substr(0, mark));
  // Without these three, nothing in a name can end the script element that holds the data.
  for (const char c : data.dump(-1, ' ', false, json::error_handler_t::replace)) {
    if (c == '<' || c == '>' || c == '&') {
      html += c == '<' ? "\\u003c" : c == '>' ? "\\u003e" : "\\u0026";
    } else {
      html += c;
    }
  }
  return html.append(frame.substr(mark + data_mark.size()));
}

}  // namespace stepgraph::report
