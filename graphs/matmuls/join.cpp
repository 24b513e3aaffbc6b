// Layers that take one input, as q, k and v do, make three kinds of matmuls that can be one each:
//
//   x w1, x w2          ->  x [w1 w2]           more columns
//   g1' x, g2' x        ->  [g1 g2]' x          more rows
//   g1 w1' + g2 w2'     ->  [g1 g2] [w1 w2]'    more depth
//
// Only temporaries move, such as the 16-bit copies of weights, so joining costs no copy of those.
#include <algorithm>

#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/matmuls/side_by_side.h"
#include "stepgraph/graphs/matmuls/terms.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/program/own_calls.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/support/mapped.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;
using own_calls::view_at;

constexpr size_t most_joined = 4;
constexpr int64_t least_shared = 1 << 18;  // elements. Smaller matmuls do better as loops.

// The operands that grow, each with its dimension.
using Growth = std::vector<std::pair<size_t, size_t>>;
const Growth more_columns{{Matmul::right, 1}, {Matmul::out, 1}, {Matmul::bias, 0}};
const Growth more_rows{{Matmul::left, 0}, {Matmul::out, 0}};
const Growth more_depth{{Matmul::left, 1}, {Matmul::right, 0}};

bool is_joinable(const Node& node) {
  const auto is_aligned = [&](size_t place) { return is_aligned_matrix(view_at(node, place)); };
  return node.op == Matmul::op && !node.fence && view_at(node, Matmul::out).sizes.size() == 2 &&
         is_aligned(Matmul::out) && is_aligned(Matmul::left) && is_aligned(Matmul::right);
}

// What has to be equal in those that are joined.
std::string settings_of(const Node& matmul) {
  return {matmul.arguments[Matmul::bias].get<View>() != nullptr ? 'b' : '-',
          *matmul.arguments[Matmul::relu].get<bool>() ? 'r' : '-',
          matmul.math.tf32_matmul ? 't' : '-', matmul.math.deterministic ? 'd' : '-'};
}

class Joiner {
 public:
  explicit Joiner(Program program)
      : rewriter_(std::move(program)), order_(index_range(0, rewriter_.size())) {}

  // Depth comes first, since it lays out all the weights, of which forward may join only some.
  Program run(const PassOptions& options) && {
    for (int entry = 0; entry < rewriter_.size(); ++entry) {
      if (rewriter_[entry].loop) join_terms(entry);
    }
    for (const auto& entries : sharing(Matmul::left)) join(entries, more_columns);
    for (const auto& entries : sharing(Matmul::right)) {
      if (Matmul::is_bare(node(entries[0]))) join(entries, more_rows);
    }
    Program program = std::move(rewriter_).finish(order_);
    if (!has_copies_ || std::ranges::count(options.disabled, "fuse") > 0) return program;
    return registered_passes().at("fuse")(std::move(program), options);
  }

 private:
  using Families = std::map<std::string, std::vector<int>>;

  const Node& node(int entry) const { return rewriter_[entry].node; }

  static std::vector<std::vector<int>> in_order(const Families& families) {
    std::vector<std::vector<int>> all = mapped(families, [](auto& each) { return each.second; });
    std::ranges::sort(all);
    return all;
  }

  // A result that backward needs would keep the others alive, so it joins only its like.
  std::vector<std::vector<int>> sharing(size_t operand) const {
    Families families;
    for (const int entry : order_) {
      if (rewriter_[entry].removed || !is_joinable(node(entry))) continue;
      const View& shared = view_at(node(entry), operand);
      const std::set<int>& users = rewriter_.users(view_at(node(entry), Matmul::out).buffer);
      const bool lasts = !node(entry).backward &&
                         std::ranges::any_of(users, [&](int user) { return node(user).backward; });
      if (shared.numel() < least_shared) continue;
      families[to_text(shared) + settings_of(node(entry)) + (lasts ? "lasts" : "")].push_back(
          entry);
    }
    return in_order(families);
  }

  // The matmul that makes a buffer for this one load alone, or -1. A sum of float16 could overflow
  // where eager's, in float32, does not.
  int maker_of(const View& load, int reader) const {
    const std::set<int>& users = rewriter_.users(load.buffer);
    const auto buffer_of = [](const fusion::Touch& touch) { return touch.view.buffer; };
    const int maker = *users.begin();
    if (users.size() != 2 || maker == reader || !rewriter_.is_private(load.buffer) ||
        !is_joinable(node(maker)) || !Matmul::is_bare(node(maker)) || load.dtype == DType::f16 ||
        std::ranges::count(rewriter_[reader].touches, load.buffer, buffer_of) != 1)
      return -1;
    const View& out = view_at(node(maker), Matmul::out);
    // A narrow layer's weight has a small gradient, from large factors.
    const int64_t size = std::max(out.numel(), view_at(node(maker), Matmul::left).numel());
    return out.buffer == load.buffer && out.dtype == load.dtype && size >= least_shared &&
                   is_plain(out) && out.bytes() == rewriter_.buffer(out.buffer).bytes
               ? maker
               : -1;
  }

  void join_terms(int reader) {
    const auto nameless = [](View view) {
      view.buffer = 0;
      return to_text(view);
    };
    const Loop before = *rewriter_[reader].loop;
    const std::vector<int> sums = sums_of(before);
    Families families;
    for (size_t i = 0; i < sums.size(); ++i) {
      const Instruction& load = before.values[i];
      const int maker = load.op == Op::load ? maker_of(load.view, reader) : -1;
      if (maker < 0) continue;
      families[std::to_string(sums[i]) + nameless(load.view) + settings_of(node(maker)) +
               nameless(view_at(node(maker), Matmul::out))]
          .push_back(maker);
    }
    for (const std::vector<int>& makers : in_order(families)) {
      std::vector<int> terms =
          mapped(makers, [&](int maker) { return view_at(node(maker), Matmul::out).buffer; });
      const std::optional<int> joined = join(makers, more_depth);
      if (!joined) continue;
      std::erase(terms, view_at(node(*joined), Matmul::out).buffer);
      Loop loop = *rewriter_[reader].loop;
      for (Instruction& value : loop.values) {
        if (value.op == Op::load && std::ranges::count(terms, value.view.buffer) > 0)
          value = {.type = loops::widened(value.type), .number = -0.0};
      }
      rewriter_.replace(reader, loop);
    }
  }

  // Returns the entry of the joined call.
  std::optional<int> join(std::vector<int> entries, const Growth& growth) {
    std::ranges::sort(entries);
    if (entries.size() < 2 || entries.size() > most_joined ||
        entries.back() - entries.front() > window || !can_join(rewriter_, entries))
      return std::nullopt;
    const auto operand = [&](int entry, size_t place) {
      View view = view_at(node(entry), place);
      view.written = false;
      return view;
    };
    // Factors that an earlier join has laid out give the order.
    std::ranges::stable_sort(entries, {}, [&](int entry) {
      return std::pair(operand(entry, growth[0].first).offset,
                       operand(entry, growth[1].first).offset);
    });
    Node call = node(entries[0]);
    SideBySide moves(rewriter_);
    for (const auto& [place, along] : growth) {
      if (call.arguments[place].get<View>() == nullptr) continue;
      const auto part = [&, place = place](int entry) { return operand(entry, place); };
      std::optional<View> whole = moves.join(mapped(entries, part), along);
      if (!whole) return std::nullopt;
      whole->written = place == Matmul::out;
      call.arguments[place] = {*whole};
    }
    if (std::ranges::any_of(call.arguments, [&](const Argument& operand) {
          const View* view = operand.get<View>();
          return view != nullptr && moves.has_moved(view->buffer);
        }))
      return std::nullopt;
    has_copies_ = moves.commit(order_) || has_copies_;
    for (const int entry : entries) {
      call.take_in(node(entry));
      call.keeps_precision |= node(entry).keeps_precision;
    }
    if (!put_in(rewriter_, order_, {entries, std::move(call)})) return std::nullopt;
    return entries[0];
  }

  Rewriter rewriter_;
  std::vector<int> order_;
  bool has_copies_ = false;
};

Program join_matmuls(Program program, const PassOptions& options) {
  if (options.keep_scopes) return program;
  return Joiner(std::move(program)).run(options);
}

const RegisterPass join_matmuls_pass("join-matmuls", join_matmuls);

}  // namespace
}  // namespace stepgraph
