"""Makes a wheel require the torch that it is built against. scikit-build-core calls these."""

from collections.abc import Mapping
from importlib.metadata import version


def dynamic_metadata(
    settings: Mapping[str, object], project: Mapping[str, object]
) -> dict[str, list[str]]:
    return {"dependencies": [f"torch=={version('torch').partition('+')[0]}"]}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    return {"dependencies": True}
