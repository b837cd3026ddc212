"""How far one step of a pretrained model on several ranks is from plain PyTorch's in one process.

All settings are the defaults. The batch of seven divides unevenly among the ranks, and dropout is off, since each rank
draws its own masks. The models are downloaded. Run this module by itself, as `python -m benchmarks.agreement`.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification

from fabric import Fabric
from fabric.strategies import DDPStrategy, FSDPStrategy

ROWS, RATE = 7, 0.01
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOBS = [(strategy, ranks) for strategy in (DDPStrategy, FSDPStrategy) for ranks in (2, 3)]
Weights = dict[str, Tensor]


class Task(NamedTuple):
    name: str
    model: nn.Module
    data: tuple[Tensor, ...]
    loss: Callable[..., Tensor]
    """Takes the model, a function that gathers from all ranks, and a batch."""


def tokens(rows: int = ROWS, length: int = 12) -> Tensor:
    return torch.randint(1000, 20000, (rows, length))


def resnet(dtype: torch.dtype) -> Task:
    def loss(model: nn.Module, gather: Any, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images).logits, labels)

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", dtype=dtype)
    data = torch.randn(ROWS, 3, 64, 64, dtype=dtype), torch.randint(1000, (ROWS,))
    return Task(f"ResNet-50, {dtype}", model.train(), data, loss)


def minilm() -> Task:
    def loss(model: nn.Module, gather: Any, queries: Tensor, documents: Tensor, ids: Tensor) -> Tensor:
        queries, documents = (F.normalize(model(x).last_hidden_state.mean(1), dim=-1) for x in (queries, documents))
        documents, all_ids = gather((documents, ids))
        return F.cross_entropy(20 * queries @ documents.T, (ids[:, None] == all_ids).long().argmax(1))

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", **no_dropout)
    return Task("MiniLM with gathered negatives", model.train(), (tokens(), tokens(), torch.arange(ROWS)), loss)


def smollm() -> Task:
    def loss(model: nn.Module, gather: Any, ids: Tensor) -> Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return Task("SmolLM2-135M", model.train(), (tokens(),), loss)


def step_alone(task: Task, dtype: torch.dtype) -> Weights:
    model = copy.deepcopy(task.model).to(dtype)
    batch = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in task.data]
    task.loss(model, lambda data: data, *batch).backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return model.state_dict()


def step_on_ranks(fabric: Fabric, get_task: Callable[[], Task]) -> Weights:
    task = get_task()  # as an argument, the caller's model would be given the trained weights
    model, optimizer = fabric.setup(task.model, torch.optim.SGD(task.model.parameters(), lr=RATE))
    loader = DataLoader(TensorDataset(*task.data), batch_size=math.ceil(ROWS / fabric.world_size))
    for batch in fabric.setup_dataloader(loader):
        fabric.backward(task.loss(model, fabric.gather, *batch))
        optimizer.step()
    return fabric.full_state_dict(model)


def distance(first: Weights, second: Weights) -> float:
    names = [name for name in first if first[name].is_floating_point() and "running_" not in name]
    return math.hypot(*((first[name] - second[name]).norm().item() for name in names))


def errors(task: Task) -> list[float]:
    """For each job, and last for one process in fp64: the weights' error over the step's length."""
    expected = step_alone(task, next(task.model.parameters()).dtype)
    found = []
    for strategy, ranks in JOBS:
        fabric = Fabric(accelerator="cpu", devices=ranks, strategy=strategy(start_method="fork"))
        found.append(distance(expected, fabric.launch(step_on_ranks, lambda: task)))
    found.append(distance(expected, step_alone(task, torch.float64)))
    return [error / distance(expected, task.model.state_dict()) for error in found]


@torch.no_grad()
def has_its_librarys_logits() -> bool:
    """Whether SmolLM2 under bf16-true gives those of `from_pretrained(dtype=torch.bfloat16)`, bit for bit."""
    ids = tokens(rows=1, length=256)
    expected = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)(ids).logits
    model = Fabric(accelerator="cpu", precision="bf16-true").setup(smollm().model.eval())
    return torch.equal(model(ids).logits, expected.float())


def main() -> None:
    torch.set_num_threads(1)  # a process that has started threads cannot fork ranks
    torch.manual_seed(0)
    print("model", *(f"{strategy.name}, {ranks} ranks" for strategy, ranks in JOBS), "one process in fp64", sep=" | ")
    for task in (resnet(torch.float32), resnet(torch.float64), minilm(), smollm()):
        print(task.name, *(f"{error:.0e}" for error in errors(task)), sep=" | ", flush=True)
    print("bf16-true gives from_pretrained's logits:", has_its_librarys_logits())


if __name__ == "__main__":
    main()
