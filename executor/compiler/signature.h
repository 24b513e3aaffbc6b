#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "stepgraph/executor/common/inputs.h"

namespace stepgraph {

/// What selects a variant: its tensors' shapes and types, and its plain values.
class Signature {
 public:
  /// Throws InputError for an argument that a step cannot take.
  explicit Signature(const Inputs& example);

  bool matches(const Inputs& inputs) const { return differences(inputs, 1).empty(); }

 private:
  friend class Selector;

  struct Expected {
    c10::IValue value;  // none for a tensor
    std::optional<at::ScalarType> type;
    std::vector<int64_t> sizes;
  };

  static Expected expect(const c10::IValue& value);
  static std::string describe(const Expected& expected);
  // The first few places that differ. Another count of inputs differs in more than all of them.
  std::vector<size_t> differences(const Inputs& inputs, size_t most) const;

  std::vector<Expected> expected_;
};

/// Chooses the variant for a call, in C++ and in Python.
class Selector {
 public:
  /// `holds` says whether what the variant has frozen besides its inputs is still the same.
  void add(Signature signature, size_t variant, std::function<bool()> holds = {});

  /// The first variant that fits.
  std::optional<size_t> find(const Inputs& inputs) const;
  /// The last one whose signature fits, whether or not it holds.
  std::optional<size_t> find_unguarded(const Inputs& inputs) const;
  /// For inputs that no signature fits, says how they differ from the closest. `names` may say what
  /// to call each input.
  std::string explain(const Inputs& inputs, const std::vector<std::string>& names = {}) const;

 private:
  struct Entry {
    Signature signature;
    size_t variant = 0;
    std::function<bool()> holds;
  };

  std::vector<Entry> entries_;
};

}  // namespace stepgraph
