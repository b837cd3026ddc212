"""Under the expert axis, a loop takes the steps of one process."""

import pytest

from tests_fabric.experts.models import MODELS, assert_as_one_process, by_hand, expert_job, gpt_oss, mixtral, with_lora


def _models_for(mesh):
    """gpt-oss has an attention of its own, which `context` cannot split."""
    return [build() for build in MODELS if build is not gpt_oss or "context" not in mesh]


@pytest.mark.parametrize("mesh", ["shard=2,expert=2", "tensor=2"])
def test_five_models(mesh):
    assert_as_one_process(expert_job(mesh), _models_for(mesh))


@pytest.mark.parametrize("mesh", ["shard=4,expert=2", "context=2,tensor=2,expert=4"])
def test_with_other_axes(mesh):
    assert_as_one_process(
        expert_job(mesh),
        [by_hand(), by_hand(used=2), with_lora(mixtral()), with_lora(mixtral(4 if "tensor" in mesh else 2))],
    )
