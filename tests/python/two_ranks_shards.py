"""One of the two ranks of test_sharded_parameters_give_a_whole_state_dict."""

import sys

import stepgraph
from following.harness import assert_same

group = stepgraph.Communicator.from_environment(device=sys.argv[1])


def trained(shard):
    overrides = [f"collectives.shard={shard}"]
    executor = stepgraph.Executor.from_yaml(sys.argv[2], overrides=overrides, communicator=group)
    for _ in range(3):
        executor.replay()
    executor.synchronize()
    return {name: each.cpu() for name, each in executor.state_dict().items()}


assert_same(trained("parameters"), trained("none"))
group.close()
print("passed")
