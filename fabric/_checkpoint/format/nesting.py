"""The limits on a checkpoint's dicts, lists and tuples, within which a walk over them is sure to end soon."""

from typing import Any

MAX_DEPTH = 100
MAX_REPEATS = 10**7
"""A pickle stores a list once, however many lists hold it, so a few hundred bytes can stand for 2**60 items."""
_CONTAINERS = (dict, list, tuple)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_TOO_DEEP = f"its dicts, lists and tuples are nested more than {MAX_DEPTH} deep"


def is_flat(node: Any) -> bool:
    """Whether this is a list of only numbers and strings, such as a history of losses, which a walk can skip."""
    return type(node) is list and SCALARS.issuperset(map(type, node))


def check_nesting(root: Any) -> None:
    """Raise ValueError if a tree holds itself, is nested too deeply, or repeats its parts too often."""
    measured: dict[int, tuple[int, int] | None] = {}
    repeats = 0

    def measure(node: Any, depth: int) -> tuple[int, int]:
        """The number of levels in a container, and of items on all of them."""
        nonlocal repeats
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if id(node) in measured:
            if (known := measured[id(node)]) is None:
                raise ValueError(f"it has a cycle: a {type(node).__name__} holds itself")
            if (repeats := repeats + known[1]) > MAX_REPEATS:
                raise ValueError(f"it repeats the same dicts, lists and tuples for more than {MAX_REPEATS:,} items")
            return known
        measured[id(node)] = None
        items = dict.values(node) if isinstance(node, dict) else () if is_flat(node) else node
        inner = [measure(item, depth + 1) for item in items if isinstance(item, _CONTAINERS)]
        known = 1 + max((levels for levels, _ in inner), default=0), len(node) + sum(count for _, count in inner)
        measured[id(node)] = known
        return known

    if isinstance(root, _CONTAINERS) and measure(root, 1)[0] > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
