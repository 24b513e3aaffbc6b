// Group norm sums each channel of each sample by itself, which suits channels first and last alike.
// A small loop turns those sums into a few numbers for each channel, and a third makes the result.
//
// These rules must not decline for a layout, since ATen's kernels on a GPU take only one.
#include <algorithm>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

// Sees all tensors as samples × groups × channels of a group, and then the pixels, if any.
class Groups {
 public:
  Groups(Site& site, const View& input, int64_t count) : site_(site) {
    need(input.sizes.size() >= 2 && input.numel() > 0 && count > 0);
    channels_ = input.sizes[1] / count;
    input_ = of_image(input);
    pixels_.assign(input_.sizes.size(), true);
    std::fill_n(pixels_.begin(), 3, false);
  }

  const View& input() const { return input_; }
  const std::vector<bool>& pixels() const { return pixels_; }
  /// The elements of one group of one sample.
  double size() const {
    return static_cast<double>(input_.numel()) /
           static_cast<double>(input_.sizes[0] * input_.sizes[1]);
  }

  View of_image(const View& image) const { return split(image, 1, channels_); }
  View of_weights(const View& weights) const { return split(weights, 0, channels_); }
  static View of_statistics(const View& statistics) { return unsqueezed(statistics, 2); }
  View temporary() {
    return site_.temporary(loops::widened(input_.dtype),
                           {input_.sizes.begin(), input_.sizes.begin() + 3});
  }

  /// Repeats a view for each pixel.
  View everywhere(View view) const {
    for (size_t place = 3; place < pixels_.size(); ++place)
      view = unsqueezed(view, view.sizes.size());
    return view;
  }

  Value weighted(Builder& b, size_t weights, Value value) const {
    return site_.given(weights) ? value * b.load(of_weights(site_.tensor(weights))) : value;
  }

 private:
  Site& site_;
  int64_t channels_ = 0;
  View input_;
  std::vector<bool> pixels_;
};

void group_norm(Site& site) {
  enum : uint8_t { x, weight, bias, group_count = 6, eps };
  Groups groups(site, site.tensor(x), site.integer(group_count));
  const View means = groups.temporary();
  const View variances = groups.temporary();
  Builder& channel = site.add_loop(groups.input(), groups.pixels());
  const Moments own = row_moments(channel.load(groups.input()));
  channel.store(groups.everywhere(means), own.mean);
  channel.store(groups.everywhere(variances), own.variance);

  const View centre = groups.temporary();
  const View factor = groups.temporary();
  Builder& group = site.add_loop(means, only(means, 2));
  const auto [mean, between] = row_moments(group.load(means));
  const Value scale =
      apply(Op::rsqrt, {row_mean(group.load(variances)) + between + site.number(eps)});
  group.store(Groups::of_statistics(site.result(1)), mean);
  group.store(Groups::of_statistics(site.result(2)), scale);
  group.store(centre, mean);
  group.store(factor, groups.weighted(group, weight, scale));

  const View result = groups.of_image(site.result(0));
  Builder& b = site.add_loop(result);
  const auto load = [&](const View& view) { return b.load(groups.everywhere(view)); };
  const Value centred = b.load(groups.input()) - load(centre);
  b.store(result, site.given(bias) ? add_product(load(groups.of_weights(site.tensor(bias))),
                                                 centred, load(factor))
                                   : centred * load(factor));
}

void group_norm_backward(Site& site) {
  enum : uint8_t { gradient, x, saved_mean, saved_scale, weight, group_count = 8 };
  Groups groups(site, site.tensor(x), site.integer(group_count));
  const View from_above = groups.of_image(site.tensor(gradient));
  const View scales = Groups::of_statistics(site.tensor(saved_scale));
  const auto centred = [&](Builder& b) {
    return b.load(groups.input()) -
           b.load(groups.everywhere(Groups::of_statistics(site.tensor(saved_mean))));
  };
  const View sums = groups.temporary();
  const View products = groups.temporary();
  Builder& channel = site.add_loop(groups.input(), groups.pixels());
  channel.store(groups.everywhere(sums), row_sum(channel.load(from_above)));
  channel.store(groups.everywhere(products), row_sum(channel.load(from_above) * centred(channel)));

  if (site.returns(0)) {
    const View factor = groups.temporary();
    const View offset = groups.temporary();
    const View slope = groups.temporary();
    Builder& group = site.add_loop(sums, only(sums, 2));
    const Value scale = group.load(scales);
    const auto total = [&](const View& terms) {
      return row_sum(groups.weighted(group, weight, group.load(terms))) * scale / -groups.size();
    };
    group.store(factor, groups.weighted(group, weight, scale));
    group.store(offset, total(sums));
    group.store(slope, total(products) * scale * scale);

    const View result = groups.of_image(site.result(0));
    Builder& b = site.add_loop(result);
    const auto load = [&](const View& view) { return b.load(groups.everywhere(view)); };
    b.store(result, add_product(add_product(load(offset), centred(b), load(slope)),
                                b.load(from_above), load(factor)));
  }
  if (!site.returns(1) && !site.returns(2)) return;
  sum_over(
      site, sums, only(sums, 0),
      [&](Builder& b) { return std::vector{b.load(products) * b.load(scales), b.load(sums)}; },
      [&](Builder& b, const std::vector<Value>& totals) {
        for (size_t i = 0; i < totals.size(); ++i) {
          if (site.returns(i + 1)) b.store(groups.of_weights(site.result(i + 1)), totals[i]);
        }
      });
}

const RegisterRules group_norm_table({
    {"native_group_norm", group_norm},
    {"native_group_norm_backward", group_norm_backward},
});

}  // namespace
}  // namespace stepgraph::lower
