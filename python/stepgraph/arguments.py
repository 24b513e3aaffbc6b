"""A call's arguments, as their tensors and the structure round those."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from stepgraph.structure import Leaf, Structure, flatten, places, rebuild


def take_apart(arguments: tuple[Any, ...]) -> tuple[Structure, tuple[Tensor, ...]]:
    """The structure is None if all are tensors."""
    if all(isinstance(argument, Tensor) for argument in arguments):
        return None, arguments
    tensors: list[Tensor] = []
    return flatten(arguments, tensors, "arguments"), tuple(tensors)


def put_together(structure: Structure, tensors: list[Tensor]) -> Any:
    return rebuild(structure, iter(tensors)) if structure else tensors


def leaves_of(structure: Structure, tensors: int) -> dict[str, Leaf | None]:
    """By their names in messages, as in `0['x']`."""
    if structure is None:
        return dict.fromkeys(map(str, range(tensors)))
    return {path[1:].replace("]", "", 1): leaf for path, leaf in places(structure)}


def explain_difference(
    given: dict[str, Leaf | None], prepared: Iterable[dict[str, Leaf | None]]
) -> str:
    """Against the prepared leaves that differ in the fewest places."""
    compiled = "and the step was compiled for"

    def shown(leaves: dict[str, Leaf | None], name: str) -> str:
        leaf = leaves.get(name)
        return repr(leaf.value) if leaf else "a tensor"

    def differences(expected: dict[str, Leaf | None]) -> list[str]:
        if list(given) != list(expected):
            found, wanted = (", ".join(leaves) or "none" for leaves in (given, expected))
            return [f"The inputs are {found}, {compiled} {wanted}"] * (len(given) + 1)
        return [
            f"Input {name} is {shown(given, name)}, {compiled} {shown(expected, name)}"
            for name in given
            if given[name] != expected[name]
        ]

    fewest = min(map(differences, prepared), key=len)
    start = (
        fewest[0]
        if fewest
        else "The inputs lie in other containers than when the step was compiled"
    )
    return f"{start}. To add a graph for such inputs, call prepare with them."
