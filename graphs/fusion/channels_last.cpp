// cuDNN's 16-bit kernels take channels last, and otherwise transpose each operand in each call.
#include <algorithm>
#include <map>

#include "stepgraph/graphs/fusion/fusion.h"
#include "stepgraph/graphs/fusion/rewriter.h"
#include "stepgraph/graphs/lower/lower.h"
#include "stepgraph/graphs/program/operators.h"

namespace stepgraph {
namespace {

using fusion::Rewriter;
using fusion::Touch;

bool convolves(const Node& node) {
  return has_trait(node.op, Trait::convolution) || has_trait(node.op, Trait::convolution_backward);
}

bool takes_any_layout(const Node& node, bool loops_follow) {
  if (has_trait(node.op, Trait::group_norm)) return loops_follow;
  return has_trait(node.op, Trait::keeps_channels_last) || has_lowering(node);
}

View channels_last(View view) {
  const std::vector<int64_t>& sizes = view.sizes;
  view.strides = {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]};
  view.written = false;
  return view;
}

// The same elements once their buffer has this layout.
std::optional<View> moved(const View& view, const View& layout) {
  if (view.dtype != layout.dtype) return std::nullopt;
  std::optional<View> result =
      view.sizes == layout.sizes && is_plain(view) ? layout : composed(view, coalesced(layout));
  if (!result || result->sizes != view.sizes) return std::nullopt;
  result->written = view.written;
  return result;
}

class Layouts {
 public:
  Layouts(const Rewriter& rewriter, bool loops_follow)
      : rewriter_(rewriter), loops_follow_(loops_follow) {}

  // Goes from a call to all that it can reach through images.
  void spread_from(int first) {
    for (std::vector<int> waiting{first}; !waiting.empty();) {
      const int entry = waiting.back();
      waiting.pop_back();
      for (const Touch& touch : rewriter_[entry].touches) {
        if (!can_move(touch.view)) continue;
        chosen_.emplace(touch.view.buffer, channels_last(touch.view));
        std::ranges::copy(rewriter_.users(touch.view.buffer), std::back_inserter(waiting));
      }
    }
  }

  void apply(View& view) const {
    const auto found = chosen_.find(view.buffer);
    if (found != chosen_.end()) view = *moved(view, found->second);
  }

 private:
  bool can_move(const View& image) const {
    if (image.sizes.size() != 4 || image.numel() == 0 || chosen_.contains(image.buffer) ||
        !rewriter_.is_private(image.buffer) || !is_plain(image) ||
        image.bytes() != rewriter_.buffer(image.buffer).bytes) {
      return false;
    }
    const View layout = channels_last(image);
    return std::ranges::all_of(rewriter_.users(image.buffer), [&](int user) {
      return takes_any_layout(rewriter_[user].node, loops_follow_) &&
             std::ranges::all_of(rewriter_[user].touches, [&](const Touch& touch) {
               return touch.view.buffer != image.buffer || moved(touch.view, layout);
             });
    });
  }

  const Rewriter& rewriter_;
  bool loops_follow_;
  std::map<int, View> chosen_;
};

}  // namespace

Program put_channels_last(Program program, bool loops_follow) {
  if (std::ranges::none_of(program.nodes, convolves)) return program;
  const Rewriter rewriter(program);
  Layouts layouts(rewriter, loops_follow);
  for (int entry = 0; entry < rewriter.size(); ++entry) {
    if (convolves(rewriter[entry].node) && size_of(rewriter[entry].touches[0].view.dtype) == 2) {
      layouts.spread_from(entry);
    }
  }
  for (Node& node : program.nodes) {
    change_each_view(node.arguments, [&](View& view) { layouts.apply(view); });
    for (auto& result : node.results) {
      if (result) layouts.apply(*result);
    }
  }
  return program;
}

const RegisterPass channels_last_pass("channels-last", [](Program p, const PassOptions& options) {
  return put_channels_last(std::move(p), std::ranges::count(options.disabled, "loops") == 0);
});

}  // namespace stepgraph
