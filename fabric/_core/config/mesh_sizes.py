"""The sizes of a mesh's axes, as arguments or as text such as "tensor=2,context=2". `fabric run` reads them too."""

import difflib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fabric.errors import ConfigError

_RANK_AXES = ("replicate", "shard", "context", "tensor")
"""From the outermost to the innermost, along which ranks are neighbours. Their sizes multiply to that of the job."""
AXES = (*_RANK_AXES, "expert")
"""`expert` adds no ranks. It divides those of shard, context and tensor in another way."""
REST = -1
_NOT_SUPPORTED = {"pipeline": "Pipeline", "pp": "Pipeline"}
_OTHER_NAMES = {
    "dp": "replicate",
    "data": "replicate",
    "fsdp": "shard",
    "cp": "context",
    "tp": "tensor",
    "ep": "expert",
}

Sizes = dict[str, int]
"""A size for each of `AXES`, of which one may be `REST`. `expert` is left out if it is 1, and is never `REST`."""


def check_sizes(given: Mapping[str, Any]) -> Sizes:
    """Fill in the axes that are not given. `shard` takes the ranks that are left, unless another axis does."""
    for name, size in given.items():
        check_axis_name(name)
        if isinstance(size, bool) or not hasattr(size, "__index__") or (size < 1 and size != REST):
            raise ConfigError(f"{name}={size!r} is not valid. Give a whole number of 1 or more, or -1 for the rest.")
    if given.get("expert") == REST:
        raise ConfigError("expert=-1 is not valid, since `expert` takes no ranks of its own. Give its size.")
    rest = [name for name, size in given.items() if size == REST]
    if len(rest) > 1:
        raise ConfigError(f"{' and '.join(rest)} are each -1, but only one size can take the ranks that are left.")
    defaults = dict.fromkeys(_RANK_AXES, 1) | {"shard": 1 if rest else REST}
    return defaults | {name: int(size) for name, size in given.items() if (name, size) != ("expert", 1)}


def check_axis_name(name: str) -> None:
    """Raise unless this is one of `AXES`."""
    if name in AXES:
        return
    refuse_unsupported_axis(name)
    near = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, AXES, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise ConfigError(f"A mesh has no axis {name!r}.{hint} Choose from: {', '.join(AXES)}.")


def refuse_unsupported_axis(name: str) -> None:
    """Raise if this names a kind of parallelism that fabric does not have."""
    if name in _NOT_SUPPORTED:
        raise ConfigError(
            f"{_NOT_SUPPORTED[name]} parallelism is not supported, so a mesh has no axis {name!r}. "
            "Use shard to divide the weights, and tensor to divide each layer."
        )


def parse_sizes(text: str) -> Sizes:
    """Read text such as "shard=2, tensor=2"."""
    given: dict[str, int] = {}
    for entry in text.lower().strip(", ").split(","):
        name, _, size = (word.strip() for word in entry.partition("="))
        if not size.removeprefix("-").isdecimal() or name in given:
            raise ConfigError(
                f"strategy={text!r} is not valid, at {entry.strip()!r}. Give each axis once, with a whole number, "
                "as in 'shard=2,tensor=2'."
            )
        given[name] = int(size)
    return check_sizes(given)


def show_sizes(sizes: Sizes) -> str:
    """Text that `parse_sizes` reads as these sizes. Equal sizes give equal text."""
    shown = {name: size for name, size in sizes.items() if size != 1}
    if REST not in sizes.values():
        shown["shard"] = sizes["shard"]  # without it, that axis would take the rest
    return ",".join(f"{name}={shown[name]}" for name in AXES if name in shown)


def fit_sizes(sizes: Sizes, world_size: int) -> Sizes:
    """The sizes for a job, with a number in place of `REST`."""
    fitted = _fit_to_ranks({name: sizes[name] for name in _RANK_AXES}, world_size)
    if "expert" not in sizes:
        return fitted
    ranks = world_size // fitted["replicate"]
    if ranks % sizes["expert"]:
        raise ConfigError(
            f"expert={sizes['expert']} does not divide the {ranks} rank(s) of shard, context and tensor, and adds none "
            "of its own. Change `devices`, or give it a size that does, as in 'shard=8,expert=4'."
        )
    return fitted | {"expert": sizes["expert"]}


def _fit_to_ranks(sizes: Sizes, world_size: int) -> Sizes:
    taken = math.prod(size for size in sizes.values() if size != REST)
    fitted = {name: world_size // taken if size == REST else size for name, size in sizes.items()}
    if math.prod(fitted.values()) == world_size:
        return fitted

    def distance(other: Sizes) -> float:
        return sum(abs(math.log(other[name] / size)) for name, size in sizes.items() if size != REST)

    nearest = sorted(_all_sizes(_RANK_AXES, world_size), key=distance)[:3]
    given = ",".join(f"{name}={size}" for name, size in sizes.items() if size not in (1, REST)) or "shard=1"
    problem = "does not divide" if REST in sizes.values() else "is not"
    raise ConfigError(
        f"The mesh {given} takes {taken} rank(s), which {problem} the job's {world_size}. "
        f"Change `devices`, or give sizes that fit, such as {' or '.join(repr(show_sizes(s)) for s in nearest)}."
    )


def _all_sizes(axes: tuple[str, ...], product: int) -> Iterator[Sizes]:
    first, others = axes[0], axes[1:]
    if not others:
        yield {first: product}
        return
    for size in range(1, product + 1):
        if product % size == 0:
            for sizes in _all_sizes(others, product // size):
                yield {first: size} | sizes
