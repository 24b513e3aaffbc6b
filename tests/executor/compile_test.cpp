// What a step may take and return, and what compiling refuses.
#include "stepgraph/executor/compile.h"

#include <c10/cuda/CUDAStream.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include "stepgraph/executor/optim/update.h"
#include "stepgraph/graphs/record/call.h"
#include "stepgraph/support/scope.h"
#include "stepgraph/tests/support/devices.h"
#include "stepgraph/tests/support/tensors.h"

namespace stepgraph {
namespace {

using at::Tensor;
using test::are_close;
using test::is_close;
using test::number;
using test::parameter;
using test::throws;

DEVICE_SUITE(Compile);

TEST_P(Compile, EachReplayHasItsOwnOutputs) {
  const auto value = [&](double x) { return at::full({3}, x, device()); };
  Executor executor = compile([](const Tensor& x) { return 2 * x; }, {value(0)});
  std::vector<Tensor> outputs;
  for (const double x : {1, 2, 3}) outputs.push_back(executor.replay({value(x)}).output());
  EXPECT_TRUE(are_close(outputs, {value(2), value(4), value(6)}));
}

TEST_P(Compile, QueuedReplaysSeeTheirOwnRateAndHostBatch) {
  for (const int run_ahead : {256, 7}) {
    const Tensor w = parameter(at::zeros({}, at::dtype(at::kDouble).device(device())));
    torch::optim::SGD optimizer({w}, 1.0);
    const Tensor ballast = at::randn({on_gpu() ? 2048 : 2, on_gpu() ? 2048 : 2}, device());
    const auto step = [&](const Tensor& x) {
      optimizer.zero_grad();
      (w * x.sum()).backward();
      update(optimizer);
      return std::tuple(w, at::mm(ballast, ballast).sum());
    };
    const Tensor batch = at::zeros({5}, at::kDouble);
    Executor executor =
        compile(step, {batch}, {.optimizers = {&optimizer}, .run_ahead = run_ahead});
    std::vector<Tensor> seen;
    for (int i = 1; i <= 200; ++i) {
      optimizer.param_groups()[0].options().set_lr(i);
      seen.push_back(executor.replay({batch.fill_(i + 1)}).output());
    }
    double expected = 0;
    for (int i = 1; i <= 200; ++i) {
      expected -= 5.0 * i * (i + 1);
      ASSERT_EQ(number(seen[i - 1]), expected) << "step " << i;
    }
  }
}

TEST_P(Compile, TakesManyKindsOfFunction) {
  const Tensor a = at::randn({2, 3}, device());
  const Tensor b = at::randn({2, 3}, device());
  const auto outputs = [&](auto step) { return compile(step, {a, b}).replay().outputs(); };
  EXPECT_TRUE(are_close(outputs([](auto x, auto y) { return x - y; }), {a - b}));
  EXPECT_TRUE(are_close(outputs([](const std::vector<Tensor>& all) { return all; }), {a, b}));
  EXPECT_TRUE(are_close(outputs([](Tensor x, Tensor y) { return std::pair(x.t(), y > 0); }),
                        {a.t(), b > 0}));
  EXPECT_TRUE(outputs([](const Inputs&) {}).empty());
  EXPECT_THAT([&] { outputs([](const Tensor& x) { return x; }); }, throws<InputError>("takes 1"));
}

TEST_P(Compile, InputsMayHaveAnyLayoutAndWritesReachThem) {
  Executor executor =
      compile([](const Tensor& x) { return x.add_(1) * 2; }, {at::zeros({3, 5}, device())});
  const Tensor wide = at::randn({5, 7}, device());
  for (const Tensor& x : {wide.flatten().narrow(0, 1, 15).view({3, 5}), wide.narrow(1, 2, 3).t(),
                          at::randn({3, 5})}) {
    const Tensor expected = x + 1;
    EXPECT_TRUE(is_close(executor.replay({x}).output(), expected * 2));
    EXPECT_TRUE(is_close(x, expected));
  }
}

TEST_P(Compile, ShapesAndPlainValuesSelectVariantsThatShareMemory) {
  const auto step = [](const Tensor& x, bool negate) { return (negate ? -x : x).exp().sum(0); };
  const Tensor four = at::randn({4, 1000}, device());
  const Tensor one = at::randn({1, 1000}, device());
  Executor executor = compile(step, {four, false});
  EXPECT_THAT(([&] { executor.replay({one, false}); }),
              throws<InputError>("Input 0", "[1, 1000]", "[4, 1000]", "prepare"));
  EXPECT_THAT(([&] { executor.replay({four, true}); }), throws<InputError>("Input 1", "prepare"));
  for (int i = 0; i < 2; ++i) executor.prepare({one, true});
  EXPECT_EQ(executor.captures(), 2);
  EXPECT_EQ(executor.plan(1).memory.bytes(), executor.plan(0).memory.bytes());
  EXPECT_TRUE(is_close(executor.replay({one, true}).output(), step(one, true)));
  EXPECT_TRUE(is_close(executor.replay({four, false}).output(), step(four, false), 1e-6));
}

TEST_P(Compile, RunsTheHostCodeADocumentedNumberOfTimes) {
  int runs = 0;
  Executor executor =
      compile([&](const Tensor&) { ++runs; }, {at::ones({1}, device())}, {.warmups = 2});
  executor.replay().synchronize();
  EXPECT_EQ(runs, 6);
}

TEST_P(Compile, NamesBackwardCallsAfterTheirForwardScope) {
  const Tensor w = parameter(at::ones({2}, device()));
  const auto step = [&] {
    Tensor y;
    {
      const Scope scope("wave");
      y = w.sin();
    }
    y.sum().backward();
  };
  const Executor executor =
      compile(step, {}, {.device = device(), .passes = {.disabled = {"loops"}}});
  const std::vector<Node>& nodes = executor.plan().program.nodes;
  const auto cosine = std::ranges::find(nodes, "aten::cos", &Node::op);
  ASSERT_NE(cosine, nodes.end());
  EXPECT_EQ(cosine->label(), "aten::cos in the backward of \"wave\"");
}

TEST_P(Compile, RefusesHostReadsAndCarriesOn) {
  const Tensor x = at::ones({4}, device());
  const Tensor total = at::zeros({4}, device());
  const auto compiling = [&](const std::function<Tensor(const Tensor&)>& read) {
    return [&, read] {
      const auto step = [&](const Tensor& input) {
        const Scope scope("nosy");
        return read(total.add_(at::rand_like(input)));
      };
      compile(step, {x});
    };
  };
  at::manual_seed(2);
  EXPECT_THAT(compiling([](const Tensor& t) { return t * t.sum().item<float>(); }),
              throws<CompileError>("_local_scalar_dense", "\"nosy\"", "after the replay"));
  EXPECT_THAT(compiling([](const Tensor& t) { return t.nonzero(); }),
              throws<CompileError>("nonzero"));
  EXPECT_THAT(compiling([](const Tensor& t) { return t.index({t > 0}); }),
              throws<CompileError>("aten::index", "where"));
  EXPECT_EQ(number(total.sum()), 0);
  const Tensor drawn = at::rand_like(x);
  at::manual_seed(2);
  EXPECT_TRUE(is_close(
      compile([](const Tensor& t) { return at::rand_like(t); }, {x}).replay().output(), drawn));
}

TEST_P(Compile, RefusesWhatAGraphWouldFreeze) {
  const Tensor x = at::ones({4}, device());
  int counter = 0;
  EXPECT_THAT([&] { compile([&](const Tensor& t) { return t * ++counter; }, {x}); },
              throws<CompileError>("aten::mul", "as a tensor"));
  EXPECT_THAT(
      [&] { compile([&](const Tensor& t) { return ++counter % 2 == 0 ? t.sin() : -t; }, {x}); },
      throws<CompileError>("aten::sin", "aten::neg", "branches"));
  Tensor mean = x.clone();
  EXPECT_THAT([&] { compile([&](const Tensor& t) { mean = 0.9 * mean + t; }, {x}); },
              throws<CompileError>("in place"));
  Tensor lazy;
  const auto makes_state = [&](const Tensor& t) {
    if (!lazy.defined()) lazy = at::zeros_like(t);
    lazy.add_(t);
  };
  EXPECT_THAT([&] { compile(makes_state, {x}); }, throws<CompileError>("one eager step"));
  const Tensor on_host = at::ones({4});
  const auto uploads = [&](const Tensor& t) {
    return t + (on_gpu() ? on_host * 2 : at::tensor({1.F, 2.F, 3.F, 4.F})).to(device());
  };
  EXPECT_THAT([&] { compile(uploads, {x}); }, throws<CompileError>("before compiling"));
}

TEST_P(Compile, RefusesWhatOnlyTheHostRemembers) {
  const Tensor x = at::ones({4}, device());
  Tensor previous = at::zeros_like(x);
  const auto keeps_input = [&](const Tensor& t) { return t - std::exchange(previous, t); };
  EXPECT_THAT([&] { compile(keeps_input, {x}); }, throws<CompileError>("aten::sub", "in place"));

  const Tensor average = at::zeros_like(x);
  int runs = 0;
  const auto starts = [&](const Tensor& t) {
    runs++ == 0 ? average.copy_(t) : average.lerp_(t, 0.1);
  };
  EXPECT_THAT([&] { compile(starts, {x}); }, throws<CompileError>("aten::copy_", "first run"));

  const auto seeds = [](const Tensor& t) {
    at::manual_seed(1);
    return at::rand_like(t);
  };
  EXPECT_THAT([&] { compile(seeds, {x}); }, throws<CompileError>("seeds"));

  const auto branches = [](const Tensor& t) {
    const c10::InferenceMode inference;
    return at::is_nonzero(t.sum()) ? t + 1 : t - 1;
  };
  EXPECT_THAT([&] { compile(branches, {x}); }, throws<CompileError>("hands the host a value"));
}

TEST_P(Compile, NoticesAnOutsideTensorThatWasReplaced) {
  Tensor rollout = at::ones({4}, device());
  const Tensor total = at::zeros({4}, device());
  const auto step = [&] { total.data().add_(rollout); };
  Executor first = compile(step, {}, {.device = device()});
  const Executor second = compile(step, {}, {.device = device()});
  first.replay();
  const Tensor old = total.data();
  total.set_data(old.clone());
  rollout = rollout + 1;
  EXPECT_THAT([&] { first.replay(); }, throws<Error>("Only executors", "aten::add_", "in place"));
  EXPECT_EQ(number(old.sum()), 4);
}

TEST(CompileOnGpu, FollowsWhatStaysOnTheHost) {
  REQUIRE_GPU();
  const Tensor x = at::ones({4}, at::kCUDA);
  const Tensor scale = at::full({}, 2.0);
  Executor executor = compile([&](const Tensor& t) { return t * scale; }, {x});
  EXPECT_EQ(number(executor.replay().output().sum()), 8);
  scale.fill_(3);
  EXPECT_THAT([&] { executor.replay(); }, throws<Error>("aten::mul", "on the CPU"));
  const auto tosses = [](const Tensor& t) { return number(at::rand({})) < 1e-9 ? -t : t + 1; };
  EXPECT_THAT([&] { compile(tosses, {x}); }, throws<CompileError>("aten::rand", "on the CPU"));
}

TEST_P(Compile, NamesWhatToCallInPlaceOfStockCalls) {
  const Tensor w = parameter(at::ones({2}, device()));
  torch::optim::SGD sgd({w}, 0.1);
  const auto step = [&](bool clips) {
    w.sum().backward();
    if (clips) torch::nn::utils::clip_grad_norm_(w, 1);
    if (!clips) sgd.step();
  };
  EXPECT_THAT([&] { compile(step, {false}, {.device = device()}); },
              throws<CompileError>("SGD::step", "stepgraph::update"));
  EXPECT_THAT([&] { compile(step, {true}, {.device = device()}); },
              throws<CompileError>("stepgraph::clip_grad_norm"));
  EXPECT_TRUE(is_close(w, at::ones({2})));
}

TEST_P(Compile, RefusesOptimizersThatItCannotFollow) {
  const Tensor w = parameter(at::ones({2}, device()));
  torch::optim::Adam adam({w}, 0.1);
  const auto compiling = [&](const std::function<void()>& finish, bool named) {
    return [&, finish, named] {
      const auto step = [&] {
        adam.zero_grad();
        w.sum().backward();
        finish();
      };
      CompileOptions options{.device = device()};
      if (named) options.optimizers = {&adam};
      compile(step, {}, options);
    };
  };
  EXPECT_THAT(compiling([&] { adam.step(); }, true), throws<CompileError>("stepgraph::update"));
  EXPECT_TRUE(adam.state().empty());
  EXPECT_THAT(compiling([&] { update(adam); }, false), throws<CompileError>(".optimizers"));
  const auto schedules = [&] {
    update(adam);
    adam.param_groups()[0].options().set_lr(0.5);
  };
  EXPECT_THAT(compiling(schedules, true), throws<CompileError>("scheduler"));
  EXPECT_EQ(adam.param_groups()[0].options().get_lr(), 0.1);
  EXPECT_THAT(compiling([&] { adam.step(); }, false), throws<CompileError>("stepgraph::update"));
  EXPECT_TRUE(is_close(w, at::ones({2})));
  torch::optim::Adagrad other({w});
  EXPECT_THAT([&] { update(other); }, throws<InputError>("Adagrad"));
}

// Autograd adds in place only to a plain tensor, so this fails if the hook looks like a subclass.
TEST_P(Compile, RecordsTheCallsThatEagerMakes) {
  const Tensor w = test::parameter(at::ones({4}, device()));
  std::vector<std::string> calls;
  const Interception interception([&](Call& call) {
    calls.push_back(call.full_name());
    call.run();
  });
  const Tensor h = w.exp();
  (h.sin() * h.cos()).sum().backward();
  EXPECT_THAT(calls, testing::Contains("aten::add_.Tensor"));
  EXPECT_THAT(calls, testing::Not(testing::Contains("aten::add.Tensor")));
}

TEST_P(Compile, RefusesInputsThatShareWrittenMemory) {
  const Tensor x = at::ones({2}, device());
  Executor executor =
      compile([](const Tensor& a, const Tensor& b) { return a.mul_(2) + b; }, {x, x.clone()});
  EXPECT_THAT(([&] { executor.replay({x, x}); }), throws<InputError>("shares memory"));
  EXPECT_EQ(number(x.sum()), 2);
}

TEST(CompileOnGpu, FindsWorkThatBypassesTheDispatcher) {
  REQUIRE_GPU();
  const auto step = [](const Tensor& x) {
    const Tensor y = x + 1;
    check_cuda(cudaMemsetAsync(y.data_ptr(), 0, 4, c10::cuda::getCurrentCUDAStream()), "testing");
    return y.sin();
  };
  EXPECT_THAT([&] { compile(step, {at::ones({4}, at::kCUDA)}); },
              throws<CompileError>("aten::sin", "dispatcher"));

  const CudaStream side = make_stream();
  const auto on_a_side_branch = [&](const Tensor& x) {
    const Tensor y = x + 1;
    order_streams(c10::cuda::getCurrentCUDAStream(), side.get());
    check_cuda(cudaMemsetAsync(y.data_ptr(), 0, 4, side.get()), "testing");
    const Tensor z = x.sin();
    order_streams(side.get(), c10::cuda::getCurrentCUDAStream());
    return z;
  };
  EXPECT_THAT([&] { compile(on_a_side_branch, {at::ones({4}, at::kCUDA)}); },
              throws<CompileError>("dispatcher"));
}

}  // namespace
}  // namespace stepgraph
