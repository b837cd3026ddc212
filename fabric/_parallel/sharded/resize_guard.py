"""Refusing transformers' `resize_token_embeddings` once the embeddings are sharded, before it has changed anything."""

import types
from typing import Any

from torch import nn

from fabric._core.config.optional import is_transformers_model
from fabric._core.tensors.shards import is_sharded
from fabric.errors import UsageError


def refuse_resizing(model: nn.Module) -> None:
    """Guard the method of each transformers model in this one that has shards."""
    for inner in filter(is_transformers_model, model.modules()):
        if any(is_sharded(parameter) for parameter in _vocabulary_parameters(inner)):
            vars(inner)["resize_token_embeddings"] = types.MethodType(_resize_token_embeddings, inner)


def _vocabulary_parameters(model: Any) -> list[nn.Parameter]:
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (NotImplementedError, AttributeError):  # it has no vocabulary
        return []
    return [parameter for layer in layers if isinstance(layer, nn.Module) for parameter in layer.parameters()]


def _resize_token_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    embedding = model.get_input_embeddings()
    rows = len(embedding.weight)
    wanted = new_num_tokens or rows
    wanted += -wanted % (pad_to_multiple_of or 1)
    if wanted == rows:
        return embedding
    raise UsageError(
        f"The embeddings are sharded, so they cannot be resized from {rows} to {wanted} tokens. "
        "Call resize_token_embeddings() before fabric.setup()."
    )
