#include <algorithm>
#include <limits>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

std::vector<bool> last_dimensions(const View& tensor, size_t count) {
  std::vector<bool> marked(tensor.sizes.size());
  std::fill(marked.end() - static_cast<ptrdiff_t>(count), marked.end(), true);
  return marked;
}

// ATen's kernel for RMS norm on a GPU adds up squares only where it can load four elements at a
// time. Elsewhere it runs Welford's algorithm, in which an infinity makes the whole row NaN.
bool loads_by_fours(const Site& site, int64_t columns) {
  const auto is_aligned = [](const View& tensor) {
    View from_start = tensor;
    from_start.offset = 0;
    return tensor.offset % 4 == 0 || !is_plain(from_start);  // or it gets a contiguous copy
  };
  return site.tensor(0).dtype != DType::f64 && columns % 4 == 0 && columns <= (1 << 24) &&
         is_aligned(site.tensor(0)) && (!site.given(2) || is_aligned(site.tensor(2)));
}

Value mean_square(const Site& site, Value x) {
  if (loads_by_fours(site, x.loop->columns)) return row_mean(x * x);
  return row_mean(add_product(x * 0, x, x));
}

// Layer norm, or RMS norm, which does not centre and has no bias.
Rule row_norm(bool centres) {
  return [=](Site& site) {
    const View& input = site.tensor(0);
    const std::vector<bool> marked = last_dimensions(input, site.integers(1).size());
    const size_t eps_place = centres ? 4 : 3;
    Builder& b = site.add_loop(input, marked);
    Value x = b.load(input);
    Value square;
    if (centres) {
      const auto [mean, variance] = row_moments(x);
      b.store(spread(site.result(1), input.sizes, marked), mean);
      x = x - mean;
      square = variance;
    } else {
      square = mean_square(site, x);
    }
    const double least = input.dtype == DType::f64 ? std::numeric_limits<double>::epsilon()
                                                   : std::numeric_limits<float>::epsilon();
    const Value scale =
        apply(Op::rsqrt, {square + (site.given(eps_place) ? site.number(eps_place) : least)});
    b.store(spread(site.result(centres ? 2 : 1), input.sizes, marked), scale);
    Value y = x * scale;
    if (centres && site.given(3)) {
      y = add_product(b.load(site.tensor(3)), y,
                      site.given(2) ? b.load(site.tensor(2)) : y.like(1));
    } else if (site.given(2)) {
      y = y * b.load(site.tensor(2));
    }
    b.store(site.result(0), y);
  };
}

Rule row_norm_backward(bool centres) {
  return [=](Site& site) {
    const View& input = site.tensor(1);
    std::vector<bool> marked = last_dimensions(input, site.integers(2).size());
    const View centre = spread(site.tensor(3), input.sizes, marked);
    const View scale = spread(site.tensor(centres ? 4 : 3), input.sizes, marked);
    const size_t weight = centres ? 5 : 4;
    const auto normed = [&](Builder& b) {
      return (centres ? b.load(input) - b.load(centre) : b.load(input)) * b.load(scale);
    };
    if (site.returns(0)) {
      Builder& b = site.add_loop(input, marked);
      Value above = b.load(site.tensor(0));
      if (site.given(weight)) above = above * b.load(site.tensor(weight));
      const Value below = add_product(above, normed(b), -row_mean(above * normed(b)));
      b.store(site.result(0), (centres ? below - row_mean(above) : below) * b.load(scale));
    }
    if (!site.returns(1) && !site.returns(2)) return;
    marked.flip();
    sum_over(
        site, input, marked,
        [&](Builder& b) {
          const Value above = b.load(site.tensor(0));
          return centres ? std::vector{above * normed(b), above} : std::vector{above * normed(b)};
        },
        [&](Builder& b, const std::vector<Value>& sums) {
          for (size_t i = 0; i < sums.size(); ++i) {
            if (site.returns(i + 1)) b.store(site.result(i + 1), sums[i]);
          }
        });
  };
}

// Batch norm's sums leave a few numbers for each channel, from which one more loop makes the
// result.
class Channels {
 public:
  Channels(Site& site, const View& input)
      : site_(site), input_(input), others_(input.sizes.size(), true) {
    need(others_.size() >= 2 && input.numel() > 0);
    others_[1] = false;
  }

  const std::vector<bool>& others() const { return others_; }
  double count() const {
    return static_cast<double>(input_.numel()) / static_cast<double>(input_.sizes[1]);
  }
  View along(const View& tensor) const { return spread(tensor, input_.sizes, others_); }
  View temporary() {
    return along(site_.temporary(loops::widened(input_.dtype), {input_.sizes[1]}));
  }

  Value argument(Builder& b, size_t place, double otherwise) const {
    return site_.given(place) ? b.load(along(site_.tensor(place)))
                              : b.constant(otherwise, loops::widened(input_.dtype));
  }

  void give(Builder& b, size_t result, Value value) const {
    if (site_.returns(result)) b.store(along(site_.result(result)), value);
  }

  // The median of three elements of each channel. Sums of differences from it do not cancel where
  // the mean is far larger than the deviation, nor where one of the three is an outlier.
  Value typical(Builder& b) const {
    const auto sample = [&](int64_t quarters) {
      View view = input_;
      for (size_t i = 0; i < others_.size(); ++i) {
        if (!others_[i]) continue;
        view.offset += view.sizes[i] * quarters / 4 * view.strides[i];
        view.sizes[i] = 1;
      }
      return b.load(view);
    };
    const std::vector outer{sample(1), sample(3)};
    const Value capped = apply(Op::minimum, {sample(2), apply(Op::maximum, outer)});
    return apply(Op::maximum, {capped, apply(Op::minimum, outer)});
  }

 private:
  Site& site_;
  const View& input_;
  std::vector<bool> others_;
};

void batch_norm(Site& site) {
  enum : uint8_t { x, weight, bias, running_mean, running_variance, training, momentum, eps };
  const View& input = site.tensor(x);
  Channels channels(site, input);
  const View centre = channels.temporary();
  const View factor = channels.temporary();
  const auto finish = [&](Builder& b, Value mean, Value variance) {
    const Value scale = apply(Op::rsqrt, {variance + site.number(eps)});
    channels.give(b, 1, mean);
    channels.give(b, 2, scale);
    b.store(centre, mean);
    b.store(factor, scale * channels.argument(b, weight, 1));
  };
  const auto track = [&](Builder& b, size_t place, Value value) {
    if (!site.given(place)) return;
    const double share = site.number(momentum);
    b.store(channels.along(site.tensor(place)),
            channels.argument(b, place, 0) * (1 - share) + value * share);
  };
  if (site.flag(training)) {
    const double count = channels.count();
    need(count > 1);
    sum_over(
        site, input, channels.others(),
        [&](Builder& b) {
          const Value apart = b.load(input) - channels.typical(b);
          return std::vector{apart, apart * apart};
        },
        [&](Builder& b, const std::vector<Value>& sums) {
          const Value shift = sums[0] / count;
          const Value mean = channels.typical(b) + shift;
          const Value variance =
              apply(Op::maximum, {add_product(sums[1] / count, -shift, shift), shift.like(0)});
          finish(b, mean, variance);
          track(b, running_mean, mean);
          track(b, running_variance, variance * (count / (count - 1)));
        });
  } else {
    Builder& b = site.add_loop(centre);
    finish(b, channels.argument(b, running_mean, 0), channels.argument(b, running_variance, 1));
  }
  Builder& b = site.add_loop(site.result(0));
  b.store(site.result(0), add_product(channels.argument(b, bias, 0), b.load(input) - b.load(centre),
                                      b.load(factor)));
  if (site.returns(3)) fill(site, site.result(3), 0);  // only cuDNN's backward would read it
}

Rule batch_norm_backward(bool of_cudnn) {
  enum : uint8_t {
    weight = 2,
    running_mean,
    running_variance,
    saved_mean,
    saved_scale,
    training,
    eps
  };
  return [=](Site& site) {
    const View& input = site.tensor(of_cudnn ? 0 : 1);
    const View& above = site.tensor(of_cudnn ? 1 : 0);
    const bool trains = of_cudnn || site.flag(training);
    Channels channels(site, input);
    const View factor = channels.temporary();
    const View offset = channels.temporary();
    const View slope = channels.temporary();
    const auto centred = [&](Builder& b) {
      return b.load(input) -
             b.load(channels.along(site.tensor(trains ? saved_mean : running_mean)));
    };
    sum_over(
        site, input, channels.others(),
        [&](Builder& b) { return std::vector{b.load(above), b.load(above) * centred(b)}; },
        [&](Builder& b, const std::vector<Value>& sums) {
          const Value scale = trains ? channels.argument(b, saved_scale, 1)
                                     : apply(Op::rsqrt, {channels.argument(b, running_variance, 1) +
                                                         site.number(eps)});
          channels.give(b, 1, sums[1] * scale);
          channels.give(b, 2, sums[0]);
          const Value by = scale * channels.argument(b, weight, 1);
          b.store(factor, by);
          b.store(offset, sums[0] * by / -channels.count());
          b.store(slope, sums[1] * scale * scale * by / -channels.count());
        });
    if (!site.returns(0)) return;
    Builder& b = site.add_loop(site.result(0));
    b.store(site.result(0),
            trains ? add_product(add_product(b.load(offset), centred(b), b.load(slope)),
                                 b.load(above), b.load(factor))
                   : b.load(above) * b.load(factor));
  };
}

const RegisterRules norm_table({
    {"native_layer_norm", row_norm(true)},
    {"native_layer_norm_backward", row_norm_backward(true)},
    {"_fused_rms_norm", row_norm(false)},
    {"_fused_rms_norm_backward", row_norm_backward(false)},
    {"native_batch_norm", batch_norm},
    {"cudnn_batch_norm", batch_norm},
    {"native_batch_norm_backward", batch_norm_backward(false)},
    {"cudnn_batch_norm_backward", batch_norm_backward(true)},
});

}  // namespace
}  // namespace stepgraph::lower
