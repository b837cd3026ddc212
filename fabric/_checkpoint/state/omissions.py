"""What a save's filter has left out, so that a strict load can tell that from a missing key."""

from dataclasses import dataclass, field
from typing import Any

from fabric._checkpoint.state import records
from fabric._core.tensors import tree


@dataclass
class Omissions:
    """The parts of one state that are not in its checkpoint."""

    keys: list[Any] = field(default_factory=list)
    """The keys of the state that were left out altogether."""
    names: dict[Any, list[Any]] = field(default_factory=dict)
    """For other keys of the state, the names that were left out of their dict or state dict."""
    checksums: dict[tree.Path, tuple[str, int]] = field(default_factory=dict)
    """Those of the frozen parameters among them. `frozen.py` makes and compares them."""

    @classmethod
    def of(cls, saved: Any) -> "Omissions":
        """Those that a checkpoint's tree records."""
        record = getattr(saved, records.OMITTED, {"keys": [], "names": {}})
        return cls(record["keys"], record["names"], record.get("checksums", {}))

    def as_record(self) -> dict[str, Any]:
        """The form in which a checkpoint holds them, which is empty if nothing was left out."""
        return dict(vars(self)) if self.keys or self.names else {}

    def inside(self, path: tree.Path) -> set[Any]:
        """The keys that were left out of the entry at `path`. A filter reaches only the state and its own entries."""
        if not path:
            return set(self.keys)
        return set(self.names.get(path[0], ())) if len(path) == 1 else set()
