// The contract that every back end keeps.
#include <thread>

#include "stepgraph/collectives/backends/nccl_setup.h"
#include "stepgraph/collectives/differentiable.h"
#include "stepgraph/executor/compile.h"
#include "stepgraph/tests/collectives/group.h"

namespace stepgraph {
namespace {

using namespace std::chrono_literals;
using namespace test;
using at::Tensor;

void all_reduce_joined(Communicator& group, at::TensorList tensors) {
  Operation operation = Coalesced().all_reduce(tensors, Reduction::average).operation();
  operation.joined = true;
  group.run(Coalesced(operation)).wait();
}

void check_reductions(Communicator& group) {
  const auto reduced = [&](Reduction reduction, at::ScalarType type) {
    at::Tensor tensor = filled(group, {5}, group.rank() + 1, type);
    group.all_reduce(tensor, reduction).wait();
    return tensor;
  };
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kChar,
                                    at::kByte, at::kInt, at::kLong}) {
    SCOPED_TRACE(c10::toString(type));
    EXPECT_TRUE(all_are(reduced(Reduction::sum, type), sum_over(group)));
    EXPECT_TRUE(all_are(reduced(Reduction::min, type), 1));
    EXPECT_TRUE(all_are(reduced(Reduction::max, type), group.size()));
  }
  EXPECT_TRUE(all_are(reduced(Reduction::average, at::kFloat), (group.size() + 1) / 2.0));
  EXPECT_TRUE(all_are(reduced(Reduction::sum, at::kBool).view(at::kByte), 1));

  const at::Tensor large = filled(group, {int64_t{5} << 19}, group.rank() + 1);  // 10 MiB
  const Work work = group.all_reduce(large);
  work.synchronize();
  EXPECT_TRUE(work.done());
  EXPECT_TRUE(all_are(large, sum_over(group)));

  const at::Tensor inexact = at::arange(100.0).add(group.rank()).sin().to(group.device());
  group.all_reduce(inexact).wait();
  EXPECT_TRUE(bit_equal_on_all_ranks(inexact, group));
}

void check_layouts(Communicator& group) {
  const double mine = group.rank() + 1;
  const at::Tensor base = at::arange(48.0).view({2, 2, 3, 4}).to(group.device());
  const at::Tensor channels_last = (base * mine).contiguous(at::MemoryFormat::ChannelsLast);
  const at::Tensor matrix = filled(group, {4, 2}, mine);
  const at::Tensor scalar = filled(group, {}, mine, at::kLong);
  group.all_reduce({channels_last, matrix.select(1, 0), filled(group, {0}, 0), scalar}).wait();
  EXPECT_TRUE(channels_last.equal(base * sum_over(group)));
  EXPECT_TRUE(all_are(matrix.select(1, 0), sum_over(group)));
  EXPECT_TRUE(all_are(matrix.select(1, 1), mine));
  EXPECT_TRUE(all_are(scalar, sum_over(group)));

  const at::Tensor bucket = filled(group, {16}, mine);
  all_reduce_joined(group, {bucket.slice(0, 1, 4), bucket.slice(0, 8, 14).view({2, 3})});
  EXPECT_TRUE(all_are(bucket.slice(0, 1, 4), (group.size() + 1) / 2.0));
  EXPECT_TRUE(all_are(bucket.slice(0, 8, 14), (group.size() + 1) / 2.0));
  EXPECT_TRUE(all_are(at::cat({bucket.slice(0, 0, 1), bucket.slice(0, 14)}), mine));
}

void check_broadcast(Communicator& group) {
  const at::Tensor weight = filled(group, {3, 2}, group.rank() + 1).requires_grad_();
  const at::Tensor counts = filled(group, {6}, group.rank() + 1, at::kShort);
  group.broadcast({weight, counts.slice(0, 0, 6, 2)}, group.size() - 1).wait();
  EXPECT_TRUE(all_are(weight, group.size()));
  EXPECT_TRUE(all_are(counts.slice(0, 0, 6, 2), group.size()));
  EXPECT_TRUE(all_are(counts.slice(0, 1, 6, 2), group.rank() + 1));
}

void check_gradients(Communicator& group) {
  const double mine = group.rank() + 1;
  const auto gradient = [&](Reduction reduction) {
    const at::Tensor input = filled(group, {3}, mine).requires_grad_();
    all_reduce(input, group, reduction).mul(mine).sum().backward();
    EXPECT_TRUE(all_are(input, mine));
    return input.grad();
  };
  EXPECT_TRUE(all_are(all_reduce(filled(group, {3}, mine), group), sum_over(group)));
  EXPECT_TRUE(all_are(gradient(Reduction::sum), sum_over(group)));
  EXPECT_TRUE(all_are(gradient(Reduction::average), (group.size() + 1) / 2.0));
  EXPECT_TRUE(all_are(gradient(Reduction::min), group.rank() == 0 ? sum_over(group) : 0));
}

// Each layer is linear, so its gradient is right if <layer(x), y> = <x, gradient> over all ranks.
void check_layer_gradients(Communicator& group) {
  using enum OperationKind;
  const auto values = [&](const Tensor& like, int shift) {
    return at::arange(like.numel(), like.options())
        .add(shift * group.rank())
        .remainder(7)
        .view_as(like);
  };
  for (const OperationKind kind : {reduce, broadcast, all_gather, reduce_scatter, all_to_all}) {
    const Tensor x = values(filled(group, {2 * int64_t{group.size()}, 3}, 0), 2).requires_grad_();
    const Tensor output = differentiable(kind, x, group, Reduction::sum, group.size() - 1);
    const Tensor product = output.mul(values(output, 3)).sum();
    product.backward();
    const Tensor both = at::stack({product, x.mul(x.grad()).sum()}).detach();
    group.all_reduce(both).wait();
    EXPECT_TRUE(both[0].equal(both[1]) && !all_are(both, 0)) << name_of(kind);
  }
}

// One of each operation, on tensors that exist beforehand, so that a plain capture can hold them.
class EveryOperation {
 public:
  explicit EveryOperation(Communicator& group) : group_(group) {
    for (int i = 0; i < 10; ++i) tensors_.push_back(filled(group, {2 * ranks()}, 0));
  }

  void reset(int shift) {
    shift_ = shift;
    for (const Tensor& tensor : tensors_) tensor.copy_(brought_by(group_.rank()));
  }

  void issue() const {
    const auto& t = tensors_;
    group_.all_reduce(t[1]).wait();
    group_.reduce(t[2], group_.size() - 1, Reduction::min).wait();
    group_.broadcast(t[3], group_.size() - 1).wait();
    group_.all_gather(t[4], t[0].slice(0, 0, 2)).wait();
    group_.reduce_scatter(t[5].slice(0, 0, 2), t[0]).wait();
    group_.barrier().wait();
    group_.all_to_all(t[6], t[0]).wait();
    Coalesced together;
    together.all_reduce(t[7], Reduction::min);
    if (ranks() > 1) together.send(t[0], neighbour(1)).receive(t[8], neighbour(-1));
    group_.run(together).wait();
    if (ranks() > 1 && group_.rank() == 0) group_.send(t[0], 1).wait();
    if (group_.rank() == 1) group_.receive(t[9], 0).wait();
  }

  void check() const {
    const int rank = group_.rank();
    std::vector<Tensor> all(ranks());
    for (int each = 0; each < ranks(); ++each) all[each] = brought_by(each);
    const Tensor parts = at::stack(all).view({ranks(), ranks(), 2});
    const Tensor sum = at::stack(all).sum(0);
    const std::vector<Tensor> expected{all[rank],
                                       sum,
                                       all[rank == ranks() - 1 ? 0 : rank],
                                       all.back(),
                                       parts.select(1, 0).flatten(),
                                       at::cat({sum.view({-1, 2})[rank], all[rank].slice(0, 2)}),
                                       parts.select(1, rank).flatten(),
                                       all[0],
                                       all[neighbour(-1)],
                                       all[rank == 1 ? 0 : rank]};
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(tensors_[i].cpu().equal(expected[i]))
          << "tensor " << i << " with shift " << shift_;
    }
  }

 private:
  int64_t ranks() const { return group_.size(); }
  int neighbour(int step) const { return (group_.rank() + group_.size() + step) % group_.size(); }
  Tensor brought_by(int rank) const {
    return at::arange(2.0 * group_.size()) + 100 * rank + shift_;
  }

  Communicator& group_;
  std::vector<Tensor> tensors_;
  int shift_ = 0;
};

void check_every_operation(Communicator& group) {
  EveryOperation every(group);
  int shift = 0;
  const auto check_twice = [&](const std::function<void()>& run) {
    for (int i = 0; i < 2; ++i) {
      every.reset(++shift);
      run();
      every.check();
    }
  };
  check_twice([&] { every.issue(); });
  Executor executor = compile([&] { every.issue(); }, {}, {.device = group.device()});
  check_twice([&] { executor.replay(); });
  if (group.device().is_cpu()) return;
  const Graph graph([&] { every.issue(); });
  check_twice([&] { graph.replay(group); });
}

void check_sub_groups(Communicator& group) {
  const auto half = group.split(group.rank() % 2);
  EXPECT_EQ(half->rank(), group.rank() / 2);
  const Tensor x = filled(group, {2}, group.rank());
  half->all_reduce(x).wait();
  double expected = 0;
  for (int rank = group.rank() % 2; rank < group.size(); rank += 2) expected += rank;
  EXPECT_TRUE(all_are(x, expected));
  EXPECT_EQ(group.split(group.rank() - 1) == nullptr, group.rank() == 0);
}

void check_barrier(Communicator& group) {
  const Clock::time_point start = Clock::now();
  group.exchange("");  // so rank 0 sleeps after every rank has read its clock
  if (group.rank() == 0) std::this_thread::sleep_for(200ms);
  group.barrier().synchronize();
  EXPECT_GE(Clock::now() - start, 200ms);
}

void check_contract(c10::Device device) {
  const auto group = Communicator::from_environment({.device = device});
  check_reductions(*group);
  check_layouts(*group);
  check_broadcast(*group);
  check_gradients(*group);
  check_layer_gradients(*group);
  check_every_operation(*group);
  check_sub_groups(*group);
  check_barrier(*group);
  EXPECT_EQ(group->exchange(std::to_string(group->rank())).back(),
            std::to_string(group->size() - 1));
  group->close();
  check_barrier(*Communicator::from_environment({.device = device}));
}

DEVICE_SUITE(Collectives);

TEST_P(Collectives, KeepTheContractOnOneRank) {
  check_contract(device());
}

TEST_P(Collectives, KeepTheContractOnTwoRanks) {
  run_on_ranks(2, [] { check_contract(device()); });
}

TEST_P(Collectives, KeepTheContractOnThreeRanks) {
  run_on_ranks(3, [] { check_contract(device()); });
}

TEST_P(Collectives, RefuseBadArgumentsAndCarryOn) {
  const auto group = Communicator::from_environment({.device = device()});
  const at::Tensor x = filled(*group, {4}, 1);
  EXPECT_THAT([&] { group->broadcast(x, 1); }, throws<InputError>("no rank 1"));
  EXPECT_THAT([&] { group->all_reduce(x.to(at::kInt), Reduction::average); },
              throws<InputError>("Int", "no average"));
  EXPECT_THAT([&] { group->all_reduce(x.to(at::kShort)); }, throws<InputError>("Short"));
  EXPECT_THAT([&] { group->all_reduce({x, x.expand({2, 4})}); },
              throws<InputError>("tensor 1 is expanded"));
  EXPECT_THAT([&] { group->all_reduce(x.to(at::kMeta)); }, throws<InputError>("is on meta"));
  EXPECT_THAT([&] { all_reduce_joined(*group, {x.slice(0, 2), x.slice(0, 0, 2)}); },
              throws<InputError>("ascending"));
  EXPECT_THAT([&] { group->all_gather(x.slice(0, 1), x); }, throws<InputError>("give it 4"));
  EXPECT_THAT([&] { group->send(x, 0); }, throws<InputError>("this rank itself"));
  EXPECT_THAT([] { parse_reduction("averge"); }, throws<InputError>("\"average\"?"));
  EXPECT_THAT([] { Communicator::connect({.rank = 2, .size = 2}); }, throws<InputError>("rank 2"));
  EXPECT_THAT([] { Communicator::connect({}, {.timeout = 0s}); }, throws<InputError>("timeout"));
  EXPECT_NO_THROW(group->all_reduce(x).synchronize());
}

TEST_P(Collectives, AreFoundByIdAndRefuseWorkOnceClosed) {
  auto group = Communicator::from_environment({.device = device()});
  const int64_t id = group->id();
  EXPECT_EQ(Communicator::find(id), group);
  const Work earlier = group->watch(group->stream(), "nothing");
  group->close();
  EXPECT_THAT([&] { group->barrier(); }, throws<CollectiveError>("closed"));
  group.reset();
  EXPECT_TRUE(earlier.done());
  EXPECT_THAT([&] { Communicator::find(id); }, throws<CollectiveError>("does not exist"));
}

TEST(Nccl, RefusesAVersionThatCannotBeCaptured) {
  EXPECT_THAT([] { require_capturable_nccl(2804); }, throws<CollectiveError>("2.8.4"));
  EXPECT_THAT([] { require_capturable_nccl(20905); }, throws<CollectiveError>("2.9.5"));
  EXPECT_NO_THROW(require_capturable_nccl(20906));
}

}  // namespace
}  // namespace stepgraph
