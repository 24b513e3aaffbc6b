"""Skips one module's call, and its backward, inside a step whose other host code has to run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from stepgraph import _native
from stepgraph.skip.backward import Graph, Slot
from stepgraph.skip.footprint import Unprovable
from stepgraph.skip.functions import FunctionPart
from stepgraph.skip.proof import Run, Skip, signature_of
from stepgraph.skip.values import Arguments, Template

LEAST_CALLS = 16
"""Of operators. Following fewer costs no more than the node that stands in for their backward."""
AUTOGRAD_FIELDS = {"grad", "grad_fn", "is_leaf", "register_hook", "retain_grad", "run_backward"}
MOST_TRIALS = 128


def inputs_of(output: Tensor, arguments: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
    """The places of the arguments that backward reaches, and the leaves that it reaches besides."""
    edges = [get_gradient_edge(each) for each in arguments]
    places = {(each.node, each.output_nr): index for index, each in enumerate(edges)}
    reached, leaves, seen, waiting = set(), [], set(), [output.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        for edge in node.next_functions:
            if edge in places:
                reached.add(places[edge])
            elif edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                waiting.append(edge[0])
    return sorted(reached), leaves


def moving_among(tensors: Sequence[Tensor], lasting: Any) -> list[int]:
    """The first place of each argument that needs a gradient and is not the module's own."""
    places = {
        id(each): index for index, each in reversed(list(enumerate(tensors))) if each.requires_grad
    }
    return sorted(index for key, index in places.items() if key not in lasting)


def with_history(tensors: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[int]:
    given = set(map(id, arguments))
    return [
        index for index, each in enumerate(tensors) if each.requires_grad and id(each) not in given
    ]


def drop_values(leaf: Tensor) -> None:
    """The graph keeps its leaves, and needs none of their values."""
    leaf.data = torch.empty(0, dtype=leaf.dtype, device=leaf.device)


class ModuleSkip(Skip):
    graph: Graph | None = None
    moving: list[int]
    attached: list[int]

    def result(self, made: list[Tensor], saved: _native.Saved, given: Arguments) -> Any:
        if self.graph is not None:
            outputs = [made[index] for index in self.attached]
            moving = [given.tensors[index] for index in self.moving]
            for index, each in zip(
                self.attached, self.graph.attach(outputs, saved, moving), strict=True
            ):
                made[index] = each
        return self.build(made, given.containers)


class ModulePart(FunctionPart):
    """A trial on the real arguments proves it. Only then is it run on stand-ins, for its graph."""

    def __init__(self, follower: _native.Follower, function: Callable[..., Any]) -> None:
        super().__init__(follower, function)
        self.is_too_small = False
        self.may_record = False
        """Each new graph changes the order of the step's calls, so parts wait for each other."""
        self._trials: dict[Hashable, ModuleSkip] = {}

    def __reduce__(self) -> Any:
        """A copy of its module that is made in the step has nothing in this place."""
        return type(None), ()

    def prove(self, arguments: tuple[Any, ...], options: dict[str, Any], given: Arguments) -> Any:
        signature = signature_of(given)
        trial = self._trials.get(signature)
        if (
            trial
            and trial.holds(given)
            and trial.part.takes_its_branches(self.prover.follower, given.tensors)
        ):
            if not self.may_record:
                return self.function(*arguments, **options)
            return self._record_graph(self._trials.pop(signature), arguments, options, given)
        versions = [0 if each.is_inference() else each._version for each in given.tensors]
        run = Run(self.prover, self.function, given, sees_gradients=False)

        def prove() -> None:
            run.check(arguments, options)
            reads = run.proven.reads
            if used := reads.names & AUTOGRAD_FIELDS:
                raise Unprovable(f"the use of {min(used)}", line=reads.line_using(min(used)))
            if run.footprint.applies_functions:
                raise Unprovable("an autograd function in Python")
            template = run.template_of(result)
            tensors = template.release_tensors()
            outputs = [tensors[index] for index in with_history(tensors, given.tensors)]
            is_trial = torch.is_grad_enabled() and any(
                each.requires_grad for each in (*given.tensors, *run.proven.tensors)
            )
            if outputs and (not is_trial or any(each.is_leaf for each in outputs)):
                raise Unprovable("a result that starts a history of its own")
            for each, version in zip(given.tensors, versions, strict=True):
                if each.requires_grad and each._version != version:
                    raise Unprovable("the change of an argument that needs a gradient")
            # Backward can go through each of several results alone, and one node cannot.
            if len(outputs) > 1 or any(
                _native.share_memory(a, b) for a in outputs for b in tensors if a is not b
            ):
                raise Unprovable("several results that need gradients")
            moving = [
                given.tensors[index] for index in moving_among(given.tensors, run.proven.objects)
            ]
            if any(
                id(leaf) not in run.proven.objects
                for each in outputs
                for leaf in inputs_of(each, moving)[1]
            ):
                raise Unprovable("a new tensor that needs a gradient")
            skip = ModuleSkip(
                run, run.finish(tensors, [""] * len(tensors), is_trial=is_trial), template
            )
            self.is_too_small = skip.part.length() < LEAST_CALLS
            if not is_trial:
                self.prover.add(given.key, skip)
            elif len(self._trials) < MOST_TRIALS:
                self._trials[signature] = skip

        try:
            result = run.call(arguments, options)
            self.prover.attempt(prove)
            return result
        finally:
            run.close()

    def _record_graph(
        self,
        skip: ModuleSkip,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        given: Arguments,
    ) -> Any:
        skip.moving = moving_among(given.tensors, skip.objects)
        leaves = {
            id(given.tensors[index]): given.tensors[index].detach().requires_grad_()
            for index in skip.moving
        }
        outer = Template((arguments, options), skip.objects)
        arguments, options = outer.build([leaves.get(id(each), each) for each in outer.tensors], ())
        inner = Arguments(arguments, options)
        slot, saved = Slot(), _native.Saved()
        reached = [each for each in skip.objects.values() if issubclass(type(each), Tensor)]
        recorder = _native.PartRecorder(self.prover.follower, inner.tensors, None, reached, False)
        # With accumulators of its own, the graph keeps none of the weights' from being made anew.
        put_back = _native.set_accumulators_aside([each for each in reached if each.requires_grad])
        try:
            # Autocast's copies of the weights must not link this graph with another.
            torch.clear_autocast_cache()
            slot.saved = saved
            with slot.hooks():
                template = Template(
                    self.function(*arguments, **options), skip.objects, inner.containers
                )
            torch.clear_autocast_cache()
            tensors = template.release_tensors()
            found = recorder.finish(tensors, [""] * len(tensors), saved, False)
            skip.build, skip.attached = template.build, with_history(tensors, inner.tensors)
            for output in (tensors[index] for index in skip.attached):
                moving = list(leaves.values())
                used, weights = inputs_of(output, moving)
                skip.moving = [skip.moving[index] for index in used]
                edges = [
                    get_gradient_edge(each)
                    for each in (*(moving[index] for index in used), *weights)
                ]
                skip.graph = Graph([output], edges, weights, slot)
        finally:
            put_back()
            slot.saved = None
            recorder.close()

        originals = {
            id(each): original for each, original in zip(inner.tensors, given.tensors, strict=True)
        }
        made = [originals[id(each)] if id(each) in originals else each.detach() for each in tensors]
        _native.unobserved(lambda: list(map(drop_values, leaves.values())))
        if isinstance(found, _native.Part):
            skip.part = found
            self.prover.add(given.key, skip)
        elif not found.what.endswith("on new shapes"):
            self.prover.obstacle = Unprovable(found.what, line=found.line)
        return skip.result(made, saved, given)
