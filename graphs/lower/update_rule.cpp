#include "stepgraph/graphs/lower/update_rule.h"

#include <bit>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stepgraph/graphs/loops/source.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

std::map<std::string, UpdateRule, std::less<>>& update_rules() {
  static std::map<std::string, UpdateRule, std::less<>> rules;
  return rules;
}

// A function's parameters as values of a loop, and then what it computes from them as CUDA.
class Tracer {
 public:
  lower::Value scalar(std::string name) {
    const View place{static_cast<int>(names_.size()), DType::f64, {1}, {1}};
    names_.push_back(std::move(name));
    return builder_.load(place);
  }

  std::vector<lower::Value> array(std::string_view name, int size) {
    return mapped(index_range(0, size),
                  [&](int i) { return scalar(fmt::format("{}[{}]", name, i)); });
  }

  // It computes in the type T.
  std::string statements() const {
    std::string text;
    const std::vector<loops::Instruction>& values = builder_.loop().values;
    for (size_t i = 0; i < values.size(); ++i)
      text += fmt::format("    const auto v{} = {};\n", i, expression(values[i]));
    return text;
  }

  static std::string assignments(std::string_view name, const std::vector<lower::Value>& values) {
    std::string text;
    for (size_t i = 0; i < values.size(); ++i)
      text += fmt::format("    {}[{}] = v{};\n", name, i, values[i].number);
    return text;
  }

 private:
  std::string expression(const loops::Instruction& value) const {
    if (value.op == loops::Op::load) return names_[value.view.buffer];
    if (value.op == loops::Op::constant) return fmt::format("T({:#})", value.number);
    // It may be contracted into a sum. The registers that this saves keep one more block resident.
    if (value.op == loops::Op::mul) return fmt::format("v{}", fmt::join(value.arguments, " * v"));
    return loops::arithmetic(value);
  }

  lower::Builder builder_{View{.sizes = {1}, .strides = {1}}};
  std::vector<std::string> names_;
};

std::string advance_in_cuda(const UpdateRule& rule) {
  Tracer tracer;
  const std::vector<lower::Value> settings = tracer.array("settings", device::Settings::count);
  std::vector<lower::Value> coefficients(device::Coefficients<double>::count);
  rule.advance(settings.data(), tracer.scalar("count"), coefficients.data());
  return tracer.statements() + Tracer::assignments("c", coefficients);
}

std::string update_in_cuda(const UpdateRule& rule, int kept) {
  Tracer tracer;
  const std::vector<lower::Value> c = tracer.array("c", device::Coefficients<double>::count);
  const lower::Value gradient = tracer.scalar("gradient");
  std::vector<lower::Value> weight = tracer.array("weight", 1);
  std::vector<lower::Value> moments = tracer.array("moments", kept);
  formula::Moments<lower::Value> places{};
  for (int m = 0; m < kept; ++m) places.at(m) = &moments[m];
  rule.update(c.data(), &gradient, weight.data(), places.data(), 1);
  return tracer.statements() + Tracer::assignments("weight", weight) +
         Tracer::assignments("moments", moments);
}

}  // namespace

UpdateRule::UpdateRule(unsigned kept, Advances advances, Updates updates)
    : kept_(kept), advances_(std::move(advances)), updates_(std::move(updates)) {
  const int moments = std::popcount(kept);
  cuda_ = {moments, advance_in_cuda(*this), update_in_cuda(*this, moments)};
}

void UpdateRule::add(const std::string& name, UpdateRule rule) {
  update_rules().emplace(name, std::move(rule));
}

const UpdateRule& UpdateRule::named(std::string_view name) {
  const auto found = update_rules().find(name);
  if (found == update_rules().end())
    throw CompileError(fmt::format("There is no update rule \"{}\".", name));
  return found->second;
}

}  // namespace stepgraph
