"""Describing a cluster whose launcher fabric does not detect."""

from fabric._core.config.lazy_names import explain_lacking
from fabric.plugins.environments.cluster_environment import ClusterEnvironment

__all__ = ["ClusterEnvironment"]


_DETECTED = (
    "Leave it out, since launchers are detected. For one that is not, pass a ClusterEnvironment of your own, or "
    "Lightning's object, in `plugins`."
)
explain_lacking(
    __name__,
    {
        **{
            f"{launcher}Environment": _DETECTED
            for launcher in ("Kubeflow", "LSF", "MPI", "SLURM", "TorchElastic", "XLA")
        },
        "LightningEnvironment": "Leave it out: fabric.launch() starts the ranks unless a launcher has.",
    },
)
