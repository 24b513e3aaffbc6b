// A language model's head makes its logits, turns each row into a loss and a gradient, and
// multiplies that gradient. Done for some rows at a time, the logits never exist whole:
//
//   y = x w; g = f(y); dx = g w'; dw = x' g
//     ->  for each chunk i:  y = x[i] w; g = f(y); dx[i] = g w'; dw += x[i]' g
//
// It takes any large result of a matmul whose users all go by rows.
#include <algorithm>

#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/matmuls/autotune.h"
#include "stepgraph/graphs/passes/pass.h"
#include "stepgraph/graphs/plan/plan.h"
#include "stepgraph/graphs/program/own_calls.h"

namespace stepgraph {
namespace {

using namespace matmuls;
using own_calls::Matmul;
using own_calls::view_at;

constexpr int64_t most_chunks = 8;
constexpr int64_t fewest_rows = 16;
// Kernels on chunks of at least this size are as fast as on the whole.
constexpr int64_t free_rows = 1024;
constexpr int64_t free_bytes = int64_t{256} << 20;

class Chunker {
 public:
  /// `may_sum` allows matmuls along the rows, whose float32 sums cost time.
  Chunker(Program program, int64_t count, bool may_sum)
      : rewriter_(std::move(program)), count_(count), may_sum_(may_sum) {}

  std::optional<Program> run(int buffer) && {
    if (!take_in(buffer, rewriter_.buffer(buffer).bytes / 4) || entries_.empty())
      return std::nullopt;
    std::vector<int> calls;
    for (chunk_ = 0; chunk_ < count_; ++chunk_) {
      for (auto& [whole, part] : parts_)
        part = rewriter_.add_temporary(DType::u8, {rewriter_.buffer(whole).bytes / count_}).buffer;
      for (const int entry : entries_) {
        std::optional<Node> call = rewriter_[entry].loop ? of_loop(entry) : of_matmul(entry);
        if (!call) return std::nullopt;
        calls.push_back(rewriter_.add(std::move(*call)));
      }
    }
    if (!keep_their_order(calls)) return std::nullopt;
    for (const auto& [entry, sums] : sums_) {
      calls.insert(calls.begin(), add_copy(entry, sums, nullptr));
      calls.push_back(add_copy(entry, view_at(rewriter_[entry].node, Matmul::out), &sums));
    }

    const int first = *entries_.begin();
    std::vector<int> order = index_range(0, std::ranges::min(calls));
    if (!put_in(rewriter_, order, {{entries_.begin(), entries_.end()}, rewriter_[first].node}))
      return std::nullopt;
    rewriter_.remove(first);
    order.insert(std::ranges::find(order, first), calls.begin(), calls.end());
    return std::move(rewriter_).finish(order);
  }

 private:
  // With its users, and the large buffers that the loops among those write.
  bool take_in(int buffer, int64_t large) {
    if (!parts_.try_emplace(buffer).second) return true;
    if (!rewriter_.is_private(buffer) || rewriter_.buffer(buffer).bytes % (16 * count_) != 0)
      return false;
    for (const int user : rewriter_.users(buffer)) {
      entries_.insert(user);
      const Node& node = rewriter_[user].node;
      if (!rewriter_[user].loop) {
        if (node.op != Matmul::op || view_at(node, Matmul::out).sizes.size() != 2) return false;
        continue;
      }
      for (const Instruction& effect : rewriter_[user].loop->effects) {
        if (effect.op == Op::store && rewriter_.buffer(effect.view.buffer).bytes >= large &&
            !take_in(effect.view.buffer, large))
          return false;
      }
    }
    return true;
  }

  bool narrow(View& view, size_t along) const {
    if (view.sizes[along] % count_ != 0) return false;
    const int64_t size = view.sizes[along] / count_;
    view = narrowed(view, along, chunk_ * size, size);
    return true;
  }

  // Moves each view of a large buffer to this chunk's part of it. It has to lie within that.
  std::optional<Node> on_parts(Node call) const {
    bool fits = true;
    change_each_view(call.arguments, [&](View& view) {
      const auto part = parts_.find(view.buffer);
      if (part == parts_.end()) return;
      const int64_t bytes = rewriter_.buffer(part->second).bytes;
      view.buffer = part->second;
      view.offset -= chunk_ * bytes / size_of(view.dtype);
      fits = fits && view.offset >= 0 && view.extent() <= bytes;
    });
    return fits ? std::optional(std::move(call)) : std::nullopt;
  }

  std::optional<Node> of_loop(int entry) const {
    Loop loop = *rewriter_[entry].loop;
    View places = contiguous_view(0, DType::u8, {loop.elements});
    bool fits = narrow(places, 0) && (loop.columns == 0 || places.numel() % loop.columns == 0) &&
                loop.change_places([&](const View& view) { return composed(places, view); });
    loop.elements = places.numel();
    for (Instruction& effect : loop.effects)
      fits = fits && (effect.op != Op::column_sum || narrow(effect.view, 0));
    if (!fits || !is_sound(loop)) return std::nullopt;
    return on_parts(loops::make_call({loop}, rewriter_[entry].node));
  }

  std::optional<Node> of_matmul(int entry) {
    Node call = rewriter_[entry].node;
    const auto cut = [&](size_t place, size_t along) {
      return narrow(std::get<View>(call.arguments[place].value), along);
    };
    if (cut(Matmul::out, 0) && cut(Matmul::left, 0)) {
      if (std::optional<Node> by_rows = on_parts(call)) return by_rows;
    }
    call = rewriter_[entry].node;
    const View out = view_at(call, Matmul::out);
    const auto is_other = [&](int user) { return user != entry && entries_.contains(user); };
    if (!may_sum_ || !Matmul::is_bare(call) ||
        std::ranges::any_of(rewriter_.users(out.buffer), is_other) || !cut(Matmul::left, 1) ||
        !cut(Matmul::right, 0))
      return std::nullopt;
    if (chunk_ == 0) sums_[entry] = rewriter_.add_temporary(DType::f32, out.sizes);
    if (!sums_.contains(entry)) return std::nullopt;
    View sums = sums_.at(entry);
    sums.written = true;
    call.op = Matmul::adding_op;
    call.arguments = {{sums}, call.arguments[Matmul::left], call.arguments[Matmul::right]};
    return on_parts(std::move(call));
  }

  // A later call on an earlier chunk now runs first, so the two must share nothing.
  bool keep_their_order(const std::vector<int>& calls) const {
    const size_t each = entries_.size();
    for (size_t first = 0; first < calls.size(); ++first) {
      fusion::TouchSet touched;
      touched.add(rewriter_[calls[first]]);
      for (size_t second = first + 1; second < calls.size(); ++second) {
        if (second % each < first % each && touched.conflicts_with(rewriter_[calls[second]]))
          return false;
      }
    }
    return true;
  }

  // Of zeros, without `from`.
  int add_copy(int origin, const View& to, const View* from) {
    lower::Builder builder(to);
    builder.store(to, from != nullptr ? builder.load(*from) : builder.constant(0, DType::f32));
    return rewriter_.add(loops::make_call({builder.loop()}, rewriter_[origin].node));
  }

  Rewriter rewriter_;
  int64_t count_;
  bool may_sum_;
  int64_t chunk_ = 0;
  std::set<int> entries_;
  std::map<int, int> parts_;  // each large buffer's, for this chunk
  std::map<int, View> sums_;  // by entry
};

// The results of matmuls that are among the largest temporaries, the largest first.
std::vector<View> largest_results(const Program& program) {
  constexpr size_t most_tried = 4;
  std::vector<View> results;
  for (const Node& node : program.nodes) {
    if (node.op == Matmul::op) results.push_back(view_at(node, Matmul::out));
  }
  std::ranges::stable_sort(results, std::greater(), &View::bytes);
  results.resize(std::min(results.size(), most_tried));
  return results;
}

Program chunk_rows(Program program, const PassOptions& options) {
  const int64_t room = options.room.value_or(INT64_MAX);
  if (options.keep_scopes) return program;
  for (const View& result : largest_results(program)) {
    if (result.bytes() < 2 * free_bytes && bytes_of(program, Buffer::Role::temporary) <= room)
      break;
    int64_t least = bytes_on_one_stream(program);
    std::optional<Program> best;
    for (int64_t count = 2; count <= most_chunks; count *= 2) {
      const bool is_needed = least > room;
      if (result.sizes[0] / count < (is_needed ? fewest_rows : free_rows) ||
          (!is_needed && result.bytes() / count < free_bytes))
        break;
      std::optional<Program> chunked = Chunker(program, count, is_needed).run(result.buffer);
      const int64_t bytes = chunked ? bytes_on_one_stream(*chunked) : least;
      if (bytes >= least) continue;
      least = bytes;
      best = std::move(chunked);
    }
    if (best) program = std::move(*best);
  }
  return program;
}

const RegisterPass chunk_rows_pass("chunk-rows", chunk_rows);

}  // namespace
}  // namespace stepgraph
