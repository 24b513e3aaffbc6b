// The casts that mixed precision puts round each weight, which the update can make as it goes.
#include <algorithm>
#include <map>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/fusion/update_parts.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace fusion;
using own_calls::list_at;
using own_calls::Update;

bool is_one_run(const View& view) {
  return view.strides == std::vector<int64_t>{1};
}

// Where a call takes gradients in any type.
std::optional<size_t> place_of_gradients(const Node& node) {
  if (node.op == Update::op) return Update::gradients;
  if (node.op == own_calls::ClipFactor::op || node.op == own_calls::sum_squares_op) return 0;
  return std::nullopt;
}

// Edits are collected, since an update has a view of each gradient.
using Edits = std::map<int, Node>;

Node& edited(Edits& edits, const Rewriter& rewriter, int entry) {
  return edits.try_emplace(entry, rewriter[entry].node).first->second;
}

bool has_narrow_loops(const Program& program) {
  return loops::any_instruction(program,
                                [](const Instruction& one) { return loops::is_half(one.type); });
}

Program finish(Rewriter rewriter, Edits edits) {
  for (auto& [entry, node] : edits) rewriter.replace(entry, std::move(node));
  return std::move(rewriter).finish();
}

bool takes_only_as_gradient(const Entry& reader, const View& wide) {
  const std::optional<size_t> place = place_of_gradients(reader.node);
  if (!place) return false;
  const auto fitting =
      std::ranges::count_if(list_at(reader.node, *place), [&](const Argument& item) {
        const View& view = *item.get<View>();
        return view.buffer == wide.buffer && view.dtype == wide.dtype && !view.written &&
               view.extent() <= wide.extent();
      });
  return fitting == std::ranges::count(reader.touches, wide.buffer,
                                       [](const Touch& touch) { return touch.view.buffer; });
}

// The update and the place in it of a weight that nothing else changes.
std::optional<std::pair<int, size_t>> update_of(const Rewriter& rewriter, int cast,
                                                const View& weight) {
  const std::vector<int> writers = rewriter.conflicts({weight}, -1, rewriter.size());
  if (writers.size() != 1 || writers[0] < cast || rewriter[writers[0]].node.op != Update::op) {
    return std::nullopt;
  }
  const Argument::List& parameters = list_at(rewriter[writers[0]].node, Update::parameters);
  const auto found = std::ranges::find_if(parameters, [&](const Argument& parameter) {
    const View& view = *parameter.get<View>();
    return view.buffer == weight.buffer && coalesced(permuted(view, memory_order(view))) == weight;
  });
  if (found == parameters.end()) return std::nullopt;
  return std::pair(writers[0], static_cast<size_t>(found - parameters.begin()));
}

// A rank copies its shard out of such a gradient so that the rest can go.
bool is_reduced_to_shards(const Rewriter& rewriter, int buffer) {
  return std::ranges::any_of(rewriter.users(buffer), [&](int user) {
    return rewriter[user].node.op == own_calls::AllReduce::sharded_op;
  });
}

// Hands 16-bit gradients to the clipping and the update as they are, and those in a bucket where
// they lie.
Program fold_gradient_casts(Program program) {
  if (!has_narrow_loops(program) && !has_collectives(program)) return program;
  Rewriter rewriter(std::move(program));
  Edits edits;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    const std::optional<Copy> copy = as_copy(rewriter[entry]);
    if (!copy || !is_one_run(copy->from) || !is_plain(copy->to) ||
        (copy->to.dtype != copy->from.dtype &&
         (!loops::is_half(copy->from.dtype) || copy->to.dtype != DType::f32)) ||
        copy->from.buffer == copy->to.buffer || !rewriter.is_private(copy->to.buffer) ||
        is_reduced_to_shards(rewriter, copy->from.buffer) ||
        !rewriter.conflicts({copy->from}, entry, rewriter.size()).empty()) {
      continue;
    }
    std::set<int> readers = rewriter.users(copy->to.buffer);
    readers.erase(readers.begin(), readers.upper_bound(entry));
    if (!std::ranges::all_of(
            readers, [&](int i) { return takes_only_as_gradient(rewriter[i], copy->to); })) {
      continue;
    }
    for (const int reader : readers) {
      change_each_view(edited(edits, rewriter, reader).arguments, [&](View& view) {
        if (view.buffer != copy->to.buffer) return;
        view.buffer = copy->from.buffer;
        view.dtype = copy->from.dtype;
        view.offset += copy->from.offset;
      });
    }
    rewriter.remove(entry);
  }
  return finish(std::move(rewriter), std::move(edits));
}

// Lets the update write the 16-bit weights of the next step. Their buffers become outside ones,
// which the caller has to bind and fill.
Program keep_weight_casts(Program program, const PassOptions& options) {
  if (!options.exclusive_weights || !has_narrow_loops(program)) return program;
  Rewriter rewriter(std::move(program));
  Edits edits;
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    const std::optional<Copy> copy = as_copy(rewriter[entry]);
    if (!copy || copy->from.dtype != DType::f32 || !loops::is_half(copy->to.dtype) ||
        !is_one_run(copy->to) || rewriter.buffer(copy->from.buffer).role != Buffer::Role::outside ||
        !rewriter.is_private(copy->to.buffer) ||
        rewriter.conflicts({copy->to}, -1, rewriter.size()).size() > 1) {
      continue;
    }
    const auto found = update_of(rewriter, entry, copy->from);
    if (!found || !rewriter.conflicts({copy->to, true}, found->first - 1, rewriter.size()).empty())
      continue;
    const auto [update, place] = *found;
    Node& node = edited(edits, rewriter, update);
    auto& copies = std::get<Argument::List>(node.arguments[Update::copies].value);
    copies.resize(list_at(node, Update::parameters).size(), {UndefinedTensor()});
    if (copies[place].get<View>() != nullptr) continue;
    View kept = *list_at(node, Update::parameters)[place].get<View>();
    kept.buffer = copy->to.buffer;
    kept.dtype = copy->to.dtype;
    kept.offset = copy->to.offset;
    rewriter.buffer(kept.buffer).role = Buffer::Role::outside;
    copies[place] = {std::move(kept)};
    rewriter.remove(entry);
  }
  return finish(std::move(rewriter), std::move(edits));
}

const RegisterPass gradient_casts_pass("gradient-casts", fold_gradient_casts);
const RegisterPass weight_casts_pass("weight-casts", keep_weight_casts);

}  // namespace
}  // namespace stepgraph
