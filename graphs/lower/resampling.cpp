// Calls between a small tensor and one that is a whole number of times as large: repeats, and
// upsampling or average pooling whose windows tile the image.
#include <array>
#include <bit>

#include "stepgraph/graphs/lower/rules.h"

namespace stepgraph::lower {
namespace {

constexpr int64_t largest_window = 16;  // each of its elements is a load

void repeat(Site& site) {
  View to = site.result();
  View from = site.tensor(0);
  while (from.sizes.size() < to.sizes.size()) from = unsqueezed(from, 0);
  for (size_t place = to.sizes.size(); place-- > 0;) {
    to = split(to, place, from.sizes[place]);
    from = unsqueezed(from, place);
  }
  copy(site, to, from);
}

// A batch of images with a window for each pixel of smaller ones.
class Windows {
 public:
  Windows(const View& large, const View& small) {
    need(large.sizes.size() == 4 && small.numel() > 0 && loops::is_floating(large.dtype));
    size_ = {large.sizes[2] / small.sizes[2], large.sizes[3] / small.sizes[3]};
    large_ = split(split(large, 3, size_[1]), 2, size_[0]);
    small_ = unsqueezed(unsqueezed(small, 4), 3);
    need(large_.sizes[2] == small.sizes[2] && large_.sizes[4] == small.sizes[3]);
  }

  const std::array<int64_t, 2>& size() const { return size_; }
  int64_t area() const { return size_[0] * size_[1]; }

  void spread(Site& site, double divisor) const {
    Builder& builder = site.add_loop(large_);
    builder.store(large_, builder.load(small_) / divisor);
  }

  void sum(Site& site, double divisor) const {
    need(area() <= largest_window);
    Builder& builder = site.add_loop(small_);
    const auto pixel = [&](int64_t i) {
      return builder.load(narrowed(narrowed(large_, 3, i / size_[1], 1), 5, i % size_[1], 1));
    };
    Value total = pixel(0);
    for (int64_t i = 1; i < area(); ++i) total = total + pixel(i);
    builder.store(small_, total / divisor);
  }

 private:
  std::array<int64_t, 2> size_{};
  View large_;
  View small_;
};

// ATen finds a pixel's source with a float32 reciprocal, which is exact for a power of two.
Windows upsampled(const Site& site, const View& large, const View& small, size_t first_scale) {
  Windows windows(large, small);
  for (const size_t i : {0, 1}) {
    const int64_t factor = windows.size().at(i);
    need(std::has_single_bit(static_cast<uint64_t>(factor)) &&
         (!site.given(first_scale + i) ||
          site.number(first_scale + i) == static_cast<double>(factor)));
  }
  return windows;
}

Rule average_pool(bool backward) {
  enum : uint8_t { kernel = 1, stride, padding, ceil_mode, counts_padding, divisor };
  return [=](Site& site) {
    const size_t shift = backward ? 1 : 0;
    const Windows windows =
        backward ? Windows(site.result(), site.tensor(0)) : Windows(site.tensor(0), site.result());
    // One number stands for both, and no stride for the kernel's size.
    const auto is = [&](size_t argument, const std::array<int64_t, 2>& wanted) {
      const std::vector<int64_t> given = site.integers(argument + shift);
      return given.empty() || std::array{given.front(), given.back()} == wanted;
    };
    need(is(kernel, windows.size()) && is(stride, windows.size()) && is(padding, {0, 0}) &&
         !site.given(divisor + shift));
    const auto area = static_cast<double>(windows.area());
    backward ? windows.spread(site, area) : windows.sum(site, area);
  };
}

const RegisterRules resampling_table({
    {"repeat", repeat},
    {"upsample_nearest2d",
     [](Site& site) { upsampled(site, site.result(), site.tensor(0), 2).spread(site, 1); }},
    {"upsample_nearest2d_backward",
     [](Site& site) { upsampled(site, site.tensor(0), site.result(), 3).sum(site, 1); }},
    {"avg_pool2d", average_pool(false)},
    {"avg_pool2d_backward", average_pool(true)},
});

}  // namespace
}  // namespace stepgraph::lower
