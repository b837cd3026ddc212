"""Lightning's plugins for reading and writing checkpoints, which fabric does not need."""

from fabric._core.config.lazy_names import explain_lacking

_ADVICE = "Use fabric.save() and fabric.load(), which are atomic and take any fsspec URL."
LACKING = dict.fromkeys(("CheckpointIO", "TorchCheckpointIO", "XLACheckpointIO"), _ADVICE)

explain_lacking(__name__, LACKING)
