// What a file in this folder needs to define an optimizer. It writes a struct with:
//
//   Optimizer, Options, State   libtorch's three classes
//   fields(options)             references to its own settings there, in the order of its keys
//   moments(state)              pointers to its moments there
//   advance(s, rate, count, c)  works out its own coefficients `c` from its own settings `s`, once
//                               for each update of a parameter, and returns the rate
//   direction(c, gradient, m)   updates one element of each moment, and returns what the rate
//                               multiplies
#pragma once

#include <typeinfo>
#include <unordered_set>

#include <torch/optim/optimizer.h>

#include "stepgraph/executor/optim/stock.h"
#include "stepgraph/graphs/lower/update_rule.h"
#include "stepgraph/support/error.h"
#include "stepgraph/support/text.h"

namespace stepgraph::formula {

using Range = OptimizerKind::Setting::Range;

template <typename Formula>
class LibtorchOptimizer final : public StockOptimizer {
  using Options = typename Formula::Options;
  using Stored = typename Formula::State;
  using Settings = device::Settings;

 public:
  static constexpr bool keeps_count = requires(Stored stored) { stored.step(); };

  LibtorchOptimizer(const OptimizerKind& kind, torch::optim::Optimizer& optimizer)
      : kind_(kind), optimizer_(optimizer) {
    // Module::parameters lists a tied weight under each name, and torch::load loses the state of
    // a parameter that is listed twice.
    std::unordered_set<const c10::TensorImpl*> seen;
    for (size_t group = 0; group < groups(); ++group) {
      if (kind.kept(settings(group)) == 0) continue;
      std::erase_if(optimizer.param_groups()[group].params(), [&](const at::Tensor& parameter) {
        return !seen.insert(parameter.unsafeGetTensorImpl()).second;
      });
    }
  }

  static std::unique_ptr<torch::optim::Optimizer> make(
      const std::vector<OptimizerKind::Group>& groups) {
    std::vector<torch::optim::OptimizerParamGroup> made;
    made.reserve(groups.size());
    for (const OptimizerKind::Group& group : groups) made.emplace_back(*group.parameters);
    auto optimizer =
        std::make_unique<typename Formula::Optimizer>(made, options_of(groups[0].settings));
    // Set afterwards, since the constructor mixes a group's options with the defaults.
    for (size_t i = 0; i < groups.size(); ++i) {
      optimizer->param_groups()[i].set_options(
          std::make_unique<Options>(options_of(groups[i].settings)));
    }
    return optimizer;
  }

  const OptimizerKind& kind() const override { return kind_; }
  bool follows_counts() const override { return false; }
  size_t groups() const override { return optimizer_.param_groups().size(); }

  const std::vector<at::Tensor>& parameters(size_t group) const override {
    return optimizer_.param_groups()[group].params();
  }

  Settings settings(size_t group) const override {
    Options& given = options(group);
    Settings settings{};
    settings.at[Settings::rate] = given.lr();
    settings.at[Settings::weight_decay] = given.weight_decay();
    settings.at[Settings::decoupled] = kind_.decoupled ? 1 : 0;
    double* own = &settings.at[Settings::own];
    std::apply([&](const auto&... field) { ((*own++ = field), ...); }, Formula::fields(given));
    return settings;
  }

  void set_rate(size_t group, double rate) override { options(group).lr(rate); }

  std::optional<State> state(const at::Tensor& parameter) const override {
    const auto entry = optimizer_.state().find(parameter.unsafeGetTensorImpl());
    if (entry == optimizer_.state().end()) return std::nullopt;
    if (!entry->second) {
      throw InputError(
          "torch::load lost the optimizer's state for a tied weight, because the optimizer that "
          "was saved lists it twice. Give the optimizer each weight once.");
    }
    auto& stored = static_cast<Stored&>(*entry->second);
    State state;
    std::ranges::copy(Formula::moments(stored), state.moments.begin());
    if constexpr (keeps_count) state.count = stored.step();
    return state;
  }

  void set_state(const at::Tensor& parameter, int64_t count, const Moments& moments) override {
    if (count == 0) {
      optimizer_.state().erase(parameter.unsafeGetTensorImpl());
      return;
    }
    auto& entry = optimizer_.state()[parameter.unsafeGetTensorImpl()];
    if (!entry) entry = std::make_unique<Stored>();
    auto& stored = static_cast<Stored&>(*entry);
    const auto places = Formula::moments(stored);
    for (size_t m = 0; m < places.size(); ++m) {
      if (moments[m] != nullptr && !places[m]->is_same(*moments[m])) *places[m] = *moments[m];
    }
    if constexpr (keeps_count) stored.step(count);
  }

  void step(size_t group, const at::Tensor& weight, int64_t count,
            const Moments& moments) const override {
    typename Formula::Optimizer alone(std::vector{weight}, options(group));
    LibtorchOptimizer wrapped(kind_, alone);
    // One without a count makes its moment of the first gradient.
    if (moments != Moments()) wrapped.set_state(weight, keeps_count ? 1 : count, moments);
    if constexpr (keeps_count) static_cast<Stored&>(*alone.state().begin()->second).step(count);
    alone.step();
    const std::optional<State> left = wrapped.state(weight);
    for (size_t m = 0; left && m < moments.size(); ++m) {
      if (moments[m] != nullptr && left->moments[m]->defined())
        moments[m]->copy_(*left->moments[m]);
    }
  }

 private:
  static Options options_of(const Settings& settings) {
    Options made(settings.at[Settings::rate]);
    made.weight_decay(settings.at[Settings::weight_decay]);
    const double* own = &settings.at[Settings::own];
    std::apply([&]<typename... T>(T&... field) { ((field = static_cast<T>(*own++)), ...); },
               Formula::fields(made));
    return made;
  }

  Options& options(size_t group) const {
    return static_cast<Options&>(optimizer_.param_groups()[group].options());
  }

  const OptimizerKind& kind_;
  torch::optim::Optimizer& optimizer_;
};

template <typename Formula>
struct RegisterOptimizer {
  explicit RegisterOptimizer(const OptimizerKind& described) {
    using Wrapper = LibtorchOptimizer<Formula>;
    OptimizerKind& kind = optimizer_kinds()[lower_case(described.name)] = described;
    kind.keeps_count = Wrapper::keeps_count;
    kind.make = Wrapper::make;
    kind.wrap = [&kind](torch::optim::Optimizer& optimizer) {
      // The very type, since a derived class may step differently.
      const bool is_it = typeid(optimizer) == typeid(typename Formula::Optimizer);
      return is_it ? std::make_unique<Wrapper>(kind, optimizer) : nullptr;
    };
    const unsigned always = kind.kept({});
    for (unsigned kept = 0; kept < 1U << kind.moments.size(); ++kept) {
      if ((kept & always) == always) UpdateRule::define<Formula>(kind.rule_name(kept), kept);
    }
  }
};

}  // namespace stepgraph::formula
