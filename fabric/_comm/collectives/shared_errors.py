"""Raising one rank's error on all ranks, so that none waits for a rank that has failed."""

import pickle

from fabric._core.process.pickled_errors import pickled
from fabric.errors import RankFailedError


def encode(error: BaseException) -> bytes:
    """The message in which a rank tells the others of its error. A rank that has none sends an empty one."""
    return pickle.dumps((f"{type(error).__name__}: {error}", pickled(error)))


def first_of(messages: list[bytes]) -> Exception:
    """The error of the first rank that has sent one. Its cause names that rank."""
    rank = next(rank for rank, message in enumerate(messages) if message)
    summary, data = pickle.loads(messages[rank])
    rank_failed = RankFailedError(f"rank {rank} failed with {summary}")
    if data is None:
        return rank_failed
    error = pickle.loads(data)
    error.__cause__ = rank_failed
    return error
