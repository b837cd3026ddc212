"""`load_raw` of weights that transformers converts without renaming them."""

import torch

from tests_fabric.helpers.harness import assert_same, on_ranks, seeded, weights
from tests_fabric.helpers.hugging_face import transformers

Qwen = transformers.Qwen3VLMoeForConditionalGeneration


def tiny_qwen(seed):
    text = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 6, "head_dim": 8}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"num_experts": 2, "num_experts_per_tok": 1}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"deepstack_visual_indexes": [], "num_position_embeddings": 4, "patch_size": 2}
    with seeded(seed):
        return Qwen(transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision))


@on_ranks(["single", "fsdp3"])
def test_experts_load_from_the_published_layout_and_from_the_models_own(fabric, tmp_path):
    expected = weights(tiny_qwen(0))
    published = {key: value.mT.contiguous() if ".experts." in key else value for key, value in expected.items()}
    for name, saved in (("published", published), ("own", expected)):
        torch.save(saved, tmp_path / f"{name}{fabric.global_rank}.pt")
        fabric.barrier()
        fabric.load_raw(tmp_path / f"{name}0.pt", model := fabric.setup(tiny_qwen(1)))
        assert_same(weights(model), expected)
