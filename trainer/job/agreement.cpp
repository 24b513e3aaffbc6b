#include "stepgraph/trainer/job/agreement.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "stepgraph/collectives/communicator.h"
#include "stepgraph/support/checksum.h"
#include "stepgraph/support/text.h"
#include "stepgraph/trainer/stepfile/syntax/type.h"

namespace stepgraph {
namespace {

constexpr size_t most_named = 4;
constexpr int64_t most_pieces = 512;

std::string checksum_text(uint32_t sum) {
  return fmt::format("{:08x}", sum);
}

std::vector<std::string> differing_facts(const Facts& first, const Facts& other, size_t rank) {
  Facts either = first;
  either.insert(other.begin(), other.end());
  std::vector<std::string> found;
  for (const auto& entry : either) {
    const std::string& name = entry.first;
    const auto in = [&](const Facts& facts) {
      return facts.contains(name) ? facts.at(name) : "not given";
    };
    if (in(first) == in(other)) continue;
    found.push_back(
        fmt::format("{} is {} on rank 0, and {} on rank {}", name, in(first), in(other), rank));
  }
  return found;
}

// Numbered so that they sort in order.
void add_columns(std::string_view what, const std::vector<std::string>& names, Facts& facts) {
  const size_t digits = std::to_string(names.size()).size();
  for (size_t i = 0; i < names.size(); ++i)
    facts[fmt::format("{} {:0{}}", what, i + 1, digits)] = fmt::format("{:?}", names[i]);
}

Facts names_in(const BatchLayout& layout) {
  Facts facts;
  // A lone array's name is only that of its file.
  if (layout.inputs.size() > 1) add_columns("input array", input_names(layout), facts);
  add_columns("input column", layout.inputs[0].columns, facts);
  if (layout.target) add_columns("target column", layout.target->columns, facts);
  if (layout.target) add_columns("class", layout.target->labels, facts);
  return facts;
}

}  // namespace

void require_agreement(Communicator& communicator, std::string_view subject, const Facts& own) {
  using nlohmann::json;
  // CBOR takes text that is no UTF-8. The facts themselves travel only if their checksums differ.
  std::string encoded;
  json::to_cbor(json(own), encoded);
  const std::vector<std::string> sums = communicator.exchange(checksum_text(crc32c(encoded)));
  const size_t rank =
      std::ranges::find_if(sums, [&](const auto& sum) { return sum != sums[0]; }) - sums.begin();
  if (rank == sums.size()) return;

  const bool is_asked = communicator.rank() == 0 || std::cmp_equal(communicator.rank(), rank);
  const std::vector<std::string> all = communicator.exchange(is_asked ? encoded : "");
  std::vector<std::string> found = differing_facts(json::from_cbor(all[0]).get<Facts>(),
                                                   json::from_cbor(all[rank]).get<Facts>(), rank);
  if (found.size() > most_named) {
    found[most_named] = fmt::format("and {} more", found.size() - most_named);
    found.resize(most_named + 1);
  }
  throw InputError(fmt::format("The ranks' {} differ: {}. Give all ranks the same.", subject,
                               fmt::join(found, "; ")));
}

Facts facts_of(const StepFile& file) {
  Facts facts = flatten(file.whole);
  facts.erase("data.file");
  if (facts.contains("data.validation_file")) facts["data.validation_file"] = "given";
  if (file.weights) facts["weights.file"] = "given";
  return facts;
}

Facts facts_of(const Dataset& dataset) {
  const BatchLayout& layout = dataset.layout();
  Facts facts = names_in(layout);
  facts["the number of rows"] =
      std::to_string(dataset.rows(Split::train) + dataset.rows(Split::validation));
  const size_t columns = dataset.columns(Split::train).size();
  for (size_t i = 0; i < columns; ++i) {
    const bool is_input = i < layout.inputs.size();
    const Field& field = is_input ? layout.inputs[i] : *layout.target;
    std::string name = is_input ? "the input" : "the target";
    if (is_input && layout.inputs.size() > 1) name = fmt::format("{:?}", field.name);
    uint32_t sum = 0;
    for (const Split split : {Split::train, Split::validation})
      sum = dataset.checksum(split, i, sum, most_pieces);
    facts["the shape of " + name] = format_shape(field.shape);
    facts["the values' checksum of " + name] = checksum_text(sum);
  }
  return facts;
}

Facts facts_of(const checkpoint::Start& start) {
  Facts facts = names_in(start.dataset->layout());
  if (const auto seed = start.dataset->split_seed())
    facts["the held-out rows' seed"] = std::to_string(*seed);
  for (const auto& [name, tensor] : start.weights.tensors) {
    const at::Tensor dense = tensor.contiguous();
    facts["the checksum of " + name] =
        checksum_text(crc32c({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()}));
  }
  return facts;
}

}  // namespace stepgraph
