"""The variables of SLURM, MPI, LSF and Horovod, which give each process its rank but no rendezvous address."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fabric._core.config.ranks import Ranks
from fabric._launch.detect.machine_layout import PartialLayout
from fabric._launch.detect.variables import number_in, optional_number

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the ids of the batch, extern and interactive steps lie above this
# The variables for the rank, the size, the local rank and the local size.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MVAPICH = tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_JSRUN = tuple(f"JSM_NAMESPACE_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # Intel MPI has the same launcher
_OTHER_PMI = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")


@dataclass(frozen=True)
class Task:
    """What one of these launchers has told a process."""

    launcher: str
    ranks: Ranks
    job: str
    """Text that is the same for all tasks of the job, and differs from that of other jobs."""
    partial_layout: PartialLayout | None = None
    """Set if the machines in `ranks` are a guess."""
    first_host: str | None = None


_Found = list[tuple[Callable[[Mapping[str, str]], Task], tuple[str, ...]]]


def find(env: Mapping[str, str]) -> _Found:
    """For each launcher whose variables are set, innermost first: how to read them, and those that identify a task."""
    found: _Found = []
    if "HOROVOD_RANK" in env:
        found.append((_horovodrun, ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_PORT")))
    if _JSRUN[0] in env:  # which sets Open MPI's variables too
        found.append((_jsrun, (*_JSRUN[:2], "LSB_JOBID", "PMIX_NAMESPACE")))
    if _OPEN_MPI[0] in env:
        found.append((_open_mpi, (*_OPEN_MPI[:2], "PMIX_NAMESPACE")))
    for names in (_MPICH, _MVAPICH):
        if all(name in env for name in names[:3]):
            found.append((partial(_mpiexec, names), names[:2]))
    if _is_slurm_task(env):
        found.append((_slurm, ("SLURM_PROCID", "SLURM_JOB_ID", "SLURM_STEP_ID")))
    if all(name in env for name in _OTHER_PMI[:2]):  # after srun, which may set these too, and says more
        found.append((partial(_mpiexec, _OTHER_PMI), _OTHER_PMI[:2]))
    return found


def _horovodrun(env: Mapping[str, str]) -> Task:
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
    ranks = Ranks(*(number_in(env, f"HOROVOD_{name}") for name in names))
    return Task("horovodrun", ranks, env.get("HOROVOD_GLOO_RENDEZVOUS_PORT", ""))


def _mpi_layout(names: tuple[str, ...], env: Mapping[str, str]) -> tuple[Ranks, PartialLayout | None]:
    """No MPI says which machine a rank is on: OMPI_COMM_WORLD_NODE_RANK is something else."""
    rank, size = number_in(env, names[0]), number_in(env, names[1])
    stated = PartialLayout(optional_number(env, names[2]), optional_number(env, names[3]))
    return stated.guess(rank, size), None if size in (1, stated.local_size) else stated


def _open_mpi(env: Mapping[str, str]) -> Task:
    ranks, stated = _mpi_layout(_OPEN_MPI, env)
    job = env.get("PMIX_NAMESPACE", "") + env.get("OMPI_MCA_orte_hnp_uri", "")
    return Task("mpirun", ranks, job, stated)


def _mpiexec(names: tuple[str, ...], env: Mapping[str, str]) -> Task:
    """These give a job no id. On one machine, the process that started its ranks tells it from other jobs."""
    ranks, stated = _mpi_layout(names, env)
    job = str(_nearest_ancestor_without(names[0])) if stated is None else "mpiexec"
    return Task("mpiexec", ranks, job, stated)


def _nearest_ancestor_without(variable: str) -> int:
    """The launcher's process id. Wrapper scripts between it and this process have its variables too."""
    pid = os.getppid()
    try:
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        pass  # not Linux, or another user's process, which is then no wrapper
    return pid


def _jsrun(env: Mapping[str, str]) -> Task:
    ranks, stated = _mpi_layout(_JSRUN, env)
    hosts = env.get("LSB_HOSTS", "").split() or env.get("LSB_MCPU_HOSTS", "").split()[::2]
    if os.path.isfile(env.get("LSB_DJOB_RANKFILE", "")):
        hosts = Path(env["LSB_DJOB_RANKFILE"]).read_text().split()
    compute_hosts = hosts[1:] or hosts  # the first slot is the launch node's, which runs only the job script
    job = env.get("LSB_JOBID", "") + env.get("PMIX_NAMESPACE", "")
    return Task("jsrun", ranks, job, stated, compute_hosts[0] if compute_hosts else None)


def _is_slurm_task(env: Mapping[str, str]) -> bool:
    """sbatch and salloc set the task count too, in a single process. Only srun's tasks have an ordinary step id."""
    if "SLURM_STEP_ID" not in env or "SLURM_PROCID" not in env or not env["SLURM_STEP_ID"].isdecimal():
        return False
    is_shell = "SLURM_PTY_PORT" in env or env.get("SLURM_JOB_NAME") in ("bash", "sh", "zsh", "interactive")
    is_alone = env.get("SLURM_STEP_NUM_TASKS", "1") == "1"
    return int(env["SLURM_STEP_ID"]) < _FIRST_SPECIAL_SLURM_STEP and not (is_shell and is_alone)


def _slurm(env: Mapping[str, str]) -> Task:
    size = number_in(env, "SLURM_STEP_NUM_TASKS", number_in(env, "SLURM_NTASKS", 1))
    node = number_in(env, "SLURM_NODEID", 0)
    tasks = []  # on each machine: "4(x2),3" means [4, 4, 3]
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", str(size))):
        tasks += [int(count)] * int(repeats or 1)
    ranks = Ranks(number_in(env, "SLURM_PROCID"), size, number_in(env, "SLURM_LOCALID"), tasks[node], node, len(tasks))
    hosts = env.get("SLURM_STEP_NODELIST", "")  # such as "gpu[03-05,09],cpu1"
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
    job = f"{env.get('SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}"
    return Task("srun", ranks, job, first_host=first_host or None)
