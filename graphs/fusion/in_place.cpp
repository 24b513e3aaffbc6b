#include <algorithm>

#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/passes/pass.h"

namespace stepgraph {
namespace {

using namespace fusion;

// With another reader since its last write, the loop would have to wait for that one.
bool ends_here(const Rewriter& rewriter, int entry, int buffer) {
  const std::set<int>& users = rewriter.users(buffer);
  return rewriter.is_private(buffer) && *users.rbegin() == entry && users.size() > 1 &&
         !rewriter.writes(entry, buffer) && rewriter.writes(*std::next(users.rbegin()), buffer);
}

bool starts_here(const Rewriter& rewriter, int entry, int buffer, int64_t least_bytes) {
  return rewriter.is_private(buffer) && *rewriter.users(buffer).begin() == entry &&
         rewriter.buffer(buffer).bytes >= least_bytes;
}

void drop_idle_stores(Rewriter& rewriter, int entry) {
  Loop loop = rewriter[entry].loop.value();
  const auto is_idle = [&](const Instruction& effect) {
    const Instruction& value = loop.values[effect.arguments[0]];
    return effect.op == Op::store && value.op == Op::load && value.view == effect.view;
  };
  if (std::erase_if(loop.effects, is_idle) == 0) return;
  loop.prune();
  loop.effects.empty() ? rewriter.remove(entry) : rewriter.replace(entry, loop);
}

// Returns whether it found a pair.
bool reuse_an_input(Rewriter& rewriter, int entry, int64_t least_bytes) {
  const Loop before = *rewriter[entry].loop;
  for (const Instruction& store : before.effects) {
    const int fresh = store.view.buffer;
    if (store.op != Op::store || !starts_here(rewriter, entry, fresh, least_bytes)) continue;
    // A load that is stored unchanged comes first, since that store then does nothing.
    std::vector<Instruction> loads{before.values[store.arguments[0]]};
    loads.insert(loads.end(), before.values.begin(), before.values.end());
    for (const Instruction& load : loads) {
      const int old = load.view.buffer;
      const auto rename = [&](View& view) {
        view.buffer = view.buffer == fresh ? old : view.buffer;
      };
      View renamed = store.view;
      rename(renamed);
      if (load.op != Op::load || load.view != renamed || !ends_here(rewriter, entry, old) ||
          rewriter.buffer(old).bytes != rewriter.buffer(fresh).bytes) {
        continue;
      }
      Loop loop = before;
      loop.change_each_access([&](Instruction& access) { rename(access.view); });
      if (!is_sound(loop)) continue;
      for (const int user : std::set(rewriter.users(fresh))) {
        Node node = rewriter[user].node;
        change_each_view(node.arguments, rename);
        rewriter.replace(user, std::move(node));
      }
      drop_idle_stores(rewriter, entry);
      return true;
    }
  }
  return false;
}

Program write_large_in_place(Program program) {
  return write_in_place(std::move(program), 1 << 20);
}

const RegisterPass in_place_pass("in-place", write_large_in_place);

}  // namespace

Program fusion::write_in_place(Program program, int64_t least_bytes) {
  const auto is_large = [&](const Buffer& buffer) { return buffer.bytes >= least_bytes; };
  if (std::ranges::none_of(program.buffers, is_large)) return program;
  Rewriter rewriter(std::move(program));
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    while (rewriter[entry].loop && reuse_an_input(rewriter, entry, least_bytes)) {
    }
  }
  return std::move(rewriter).finish();
}

}  // namespace stepgraph
