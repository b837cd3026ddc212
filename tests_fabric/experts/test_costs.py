"""What a mixture of experts costs a GPU: the bytes that it stores, reads and gathers, and the host's waits."""

from functools import partial
from pathlib import Path

import pytest
import torch

from fabric.strategies import MeshStrategy
from tests_fabric.helpers.costs import collectives, device_memory, host_waits
from tests_fabric.helpers.harness import Job

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.cuda, pytest.mark.simulated]
LAYERS = 2


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def _loaded(fabric, folder):
    with fabric.init_module(empty_init=True):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig.from_pretrained(folder))
    fabric.load_raw(folder, model)
    return fabric.setup(model)


def _costs(fabric, folder):
    _loaded(fabric, folder)  # this reads the files of lazy imports too
    with device_memory() as before:
        start = _bytes_read()
        model = _loaded(fabric, folder)
        read = _bytes_read() - start
    with device_memory() as after:
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), fused=True))
    tokens = fabric.to_device(torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(fabric.data_rank)))
    mask = torch.ones(2, 1, 8, 8, dtype=torch.bool, device=fabric.device).tril()  # transformers would wait to make one

    def step():
        with collectives() as calls:
            loss = model(tokens, attention_mask=mask, use_cache=False).logits.square().mean()
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(call.nbytes * call.group_size for call in calls if call.name == "all_gather")

    step()
    with host_waits() as waits:
        gathered = step()
    return after.start - before.start, read, gathered, waits


@pytest.mark.parametrize(
    ("ranks", "expert", "experts"),
    [
        (4, 1, 2),
        (4, 4, 8),
        pytest.param(8, 1, 4, id="eight_ranks"),
        pytest.param(8, 4, 4, id="eight_ranks_and_the_axis"),
    ],
)
def test_a_rank_pays_for_its_own_part(tmp_path, ranks, expert, experts):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": LAYERS}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=experts)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path)
    total = sum(parameter.nbytes for parameter in model.parameters())
    of_experts = sum(parameter.nbytes for name, parameter in model.named_parameters() if ".experts." in name)
    own_experts = 0 if expert == ranks else of_experts / expert  # a rank that has whole experts need not gather them

    job = Job(partial(MeshStrategy, expert=expert), ranks, "cuda")
    for stored, read, gathered, waits in job.run(_costs, tmp_path):
        assert total / ranks <= stored <= 1.1 * total / ranks
        assert total / ranks <= read <= 1.1 * total / ranks
        assert gathered == pytest.approx(total - of_experts + own_experts, rel=0.05)
        assert expert == 1 or len(waits) == LAYERS, waits
