"""Which process this is, among how many."""

from dataclasses import dataclass

from fabric.errors import ConfigError


@dataclass(frozen=True)
class Ranks:
    """A rank's position in its job. The default is a job of one process."""

    global_rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    num_nodes: int = 1

    def __post_init__(self) -> None:
        indices = (
            (self.global_rank, self.world_size),
            (self.local_rank, self.local_size),
            (self.node_rank, self.num_nodes),
        )
        if not all(0 <= rank < size for rank, size in indices):
            raise ConfigError(
                f"{self} is impossible: each rank must lie below its size. Check the launcher's variables."
            )

    @classmethod
    def on_node(cls, local_rank: int, local_size: int, node_rank: int = 0, num_nodes: int = 1) -> "Ranks":
        """The position of a rank in a job whose machines all run `local_size` ranks."""
        return cls(
            node_rank * local_size + local_rank, num_nodes * local_size, local_rank, local_size, node_rank, num_nodes
        )
