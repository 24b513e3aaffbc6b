// Random staged loops beside the interpreter. Their numbers are small integers, so that every sum
// is exact. Nothing else runs on the GPU, which compute-sanitizer's racecheck needs.
#include "stepgraph/graphs/loops/call.h"
#include "stepgraph/graphs/loops/staged.h"
#include "stepgraph/graphs/lower/builder.h"
#include "stepgraph/graphs/matmuls/multiplication.h"
#include "stepgraph/graphs/program/text.h"
#include "stepgraph/graphs/run/stepwise.h"
#include "stepgraph/tests/graphs/ops/generated_kernels.h"
#include "stepgraph/tests/graphs/ops/random_layer.h"

namespace stepgraph {
namespace {

using namespace test;
using loops::Op;

enum class Form : uint8_t { half, tf32, fp8, windows, rows, depth, twins, low_rank, count };

const std::vector<int64_t> widths{64, 128, 192, 256};

class RandomStaged {
 public:
  /// A `width` of 0 leaves the tile's to chance.
  explicit RandomStaged(int seed, int width = 0)
      : form_(static_cast<Form>(seed % static_cast<int>(Form::count))), dice_(seed, at::kCPU) {
    call_.tf32 = form_ == Form::tf32 || (form_ == Form::windows && maybe());
    type_ = call_.tf32 ? DType::f32 : form_ == Form::low_rank || maybe() ? DType::bf16 : DType::f16;
    const int twins = form_ == Form::twins || (form_ == Form::rows && maybe()) ? 2 : 1;
    const int64_t columns = twins * dice_.one_of({24, 64, 200, 520});
    form_ == Form::windows ? add_windows(columns) : add_matrices(columns);
    if (maybe()) call_.bias = add_input(type_, {columns});
    loop_ = call_.loop(twins);
    add_epilogue();
    do {
      const auto splits = static_cast<int>(dice_.one_of({1, 1, 1, 1, 1, 2, 3, 5, 8}));
      loop_.tile = {loops::staged_rows, width > 0 ? width : static_cast<int>(dice_.one_of(widths)),
                    splits == 1 && maybe() ? 2 : 1, splits};
    } while (!loops::Staging(loop_).is_possible);
    EXPECT_TRUE(is_sound(loop_) && can_stage(loop_)) << seed;
    program_.nodes = {loops::make_call({loop_}, {})};
  }

  const Program& program() const { return program_; }

  /// After it the order of a sum shows in its last bits.
  void add_fractions() {
    for (Tensor& each : given_) {
      if (each.is_floating_point() && each.element_size() > 1) each = each * at::rand_like(each);
    }
  }

  Tensors run_on(c10::Device device) const {
    std::vector<c10::Storage> storages;
    for (const Tensor& each : given_) {
      // Rounding to TF32 gives the integer again, and cutting bits off would not.
      const bool is_factor = std::ssize(storages) < 2 && call_.tf32 && device.is_cuda();
      storages.push_back((is_factor ? each * (1 - 0x1p-13) : each.clone()).to(device).storage());
    }
    run_stepwise(program_, storages, device, {});
    Tensors results;
    loop_.for_each_access([&](const loops::Instruction& access) {
      if (!is_effect(access.op)) return;
      const Tensor result = tensor_on(storages[access.view.buffer], access.view).cpu();
      results.push_back(access.op == Op::column_sum ? result.to(at::kDouble).sum(0) : result);
    });
    return results;
  }

 private:
  bool maybe() { return dice_.one_of({0, 1}) == 1; }

  View add_tensor(const Tensor& tensor) {
    const View view = view_of(given_.emplace_back(tensor), std::ssize(program_.buffers));
    program_.buffers.push_back({.role = Buffer::Role::outside, .bytes = view.bytes()});
    return view;
  }

  View add_input(DType type, const std::vector<int64_t>& sizes) {
    return add_tensor(at::randint(-1, 2, sizes, at::kFloat).to(to_scalar_type(type)));
  }

  // Its lines are padded to 16 elements.
  View add_matrix(DType type, std::vector<int64_t> sizes, bool by_rows) {
    const size_t last = sizes.size() - 1;
    std::vector<int> order = index_range(0, std::ssize(sizes));
    if (!by_rows) std::swap(order[last], order[last - 1]), std::swap(sizes[last], sizes[last - 1]);
    const int64_t length = std::exchange(sizes[last], (sizes[last] + 15) / 16 * 16);
    return permuted(narrowed(add_input(type, sizes), last, 0, length), order);
  }

  void add_matrices(int64_t columns) {
    const bool is_narrow = form_ == Form::fp8;
    const bool along_depth = is_narrow || call_.tf32;
    const bool is_batch = (form_ == Form::half || call_.tf32) && dice_.one_of({0, 0, 1}) == 1;
    const bool is_tall = !is_batch && form_ != Form::depth && maybe();
    const int64_t rows = is_tall ? dice_.one_of({9000, 18436}) : dice_.one_of({20, 250, 1040});
    const int64_t depth = form_ == Form::depth ? 700 : dice_.one_of({16, 72, is_tall ? 300 : 900});
    constexpr int64_t groups = 6;
    const auto sizes = [&](bool has_matrices, int64_t first, int64_t second) {
      return has_matrices ? std::vector{groups, first, second} : std::vector{first, second};
    };
    call_.left = add_matrix(
        is_narrow ? (maybe() ? DType::f8e5m2 : DType::f8e4m3) : type_, sizes(is_batch, rows, depth),
        along_depth || (form_ != Form::depth && (form_ == Form::rows || maybe())));
    call_.right = add_matrix(is_narrow ? DType::f8e4m3 : type_,
                             sizes(is_batch || form_ == Form::rows, depth, columns),
                             !along_depth && (form_ == Form::depth || maybe()));
    call_.out = add_input(type_, sizes(is_batch || form_ == Form::depth, rows, columns));
    if (is_narrow) call_.scales = {add_tensor(at::full({}, 4.F)), add_tensor(at::full({}, 0.5F))};
    if (form_ != Form::rows && form_ != Form::depth) return;
    Tensor ends = std::get<0>(at::randint(form_ == Form::rows ? rows : depth, {groups}).sort());
    ends[2] = ends[1];
    call_.offsets = add_tensor(ends.to(at::kInt));
  }

  void add_windows(int64_t columns) {
    std::vector<int64_t> sizes{dice_.one_of({3, 50})};
    int64_t rows = sizes[0];
    int64_t taps = 1;
    for (loops::WindowAxis& axis : call_.windows.emplace()) {
      axis = {dice_.one_of({4, 7, 22}), dice_.one_of({1, 2, 3}), dice_.one_of({1, 1, 2, 3}),
              dice_.one_of({-2, -1, 0, 1}), dice_.one_of({-2, -1, 1, 2})};
      sizes.push_back(axis.windows * axis.stride + dice_.one_of({-1, 0, 2}));
      rows *= axis.windows;
      taps *= axis.taps;
    }
    sizes.push_back(dice_.one_of({24, 64, 136}));
    call_.left = add_input(type_, sizes);
    call_.right = add_matrix(type_, {taps, sizes.back(), columns}, !call_.tf32 && maybe());
    call_.out = add_input(type_, {rows, columns});
  }

  void add_epilogue() {
    const auto stored = [&](const loops::Instruction& store) {
      return lower::Value{&loop_, store.arguments[0]}.to(type_);
    };
    const auto add_value = [&](Op op, const View& view) {
      return loop_.add({.op = op, .type = view.dtype, .view = view});
    };
    const auto add_effect = [&](Op op, const View& view, lower::Value value) {
      loop_.effects.push_back({op, view.dtype, {value.number}, 0, view});
    };
    lower::Value value = stored(loop_.effects[0]);
    if (loop_.effects.size() > 1) value = value - stored(loop_.effects[1]) * 2;
    value = value + lower::Value{&loop_, add_value(Op::load, add_input(type_, {loop_.elements}))};
    if (form_ == Form::low_rank) {
      const int64_t rank = dice_.one_of({4, 16, 24, 64});
      const int left = add_value(Op::factor, add_matrix(type_, {loop_.rows(), rank}, maybe()));
      const int right = add_value(Op::factor, add_matrix(type_, {rank, loop_.columns}, maybe()));
      value = value + lower::Value{&loop_, loop_.add({Op::low_rank, type_, {left, right}})};
    }
    add_effect(Op::store, coalesced(add_matrix(type_, {loop_.rows(), loop_.columns}, maybe())),
               value);
    if (maybe())
      add_effect(Op::atomic_max, add_tensor(at::zeros({1})), lower::apply(Op::abs, {value}));
    if (form_ == Form::rows || maybe()) return;
    const int64_t partial_rows = call_.out.sizes.size() == 3 ? 110 : dice_.one_of({6, 40, 256});
    add_effect(Op::column_sum, add_input(DType::f32, {partial_rows, loop_.columns}), value);
  }

  Form form_;
  RandomLayer dice_;
  DType type_;
  matmuls::Multiplication call_;
  loops::Loop loop_;
  Program program_;
  Tensors given_;
};

class GpuStagedKernels : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, GpuStagedKernels, testing::Range(0, static_cast<int>(Form::count)));

TEST_P(GpuStagedKernels, EqualTheInterpreterAndRepeatBitForBit) {
  REQUIRE_GPU();
  if (compute_capability() != 90) GTEST_SKIP() << "needs Hopper";
  const c10::Device gpu(at::kCUDA, 0);
  for (int seed = GetParam(); seed < 96; seed += static_cast<int>(Form::count)) {
    RandomStaged staged(seed);
    SCOPED_TRACE(to_text(staged.program().nodes[0]));
    EXPECT_TRUE(std::ranges::equal(staged.run_on(gpu), staged.run_on(at::kCPU), &Tensor::equal))
        << seed;
    staged.add_fractions();
    EXPECT_TRUE(std::ranges::equal(staged.run_on(gpu), staged.run_on(gpu), &Tensor::equal)) << seed;
  }
}

TEST(GeneratedKernels, OfEachFormAndWidthOfStagedLoopCompile) {
  for (int seed = 0; seed < static_cast<int>(Form::count); ++seed)
    EXPECT_TRUE(kernels_compile(RandomStaged(seed).program(), 90));
  for (const int64_t width : widths)
    EXPECT_TRUE(kernels_compile(RandomStaged(0, static_cast<int>(width)).program(), 90));
}

}  // namespace
}  // namespace stepgraph
