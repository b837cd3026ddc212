"""The attention mask of a transformers model whose sequence is split.

Such a model builds its mask from `attention_mask` and `position_ids`, and from a rank's part of those it would get only
one block of it. But it passes a four-dimensional mask to attention as it is. So where the mask is more than plain
causality, the whole one is built here, by the model's own rule, and is given to it in that form. A model
in which only some layers have a sliding window takes a dict, with a mask for each type of layer.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.config.optional import is_transformers_model
from fabric._parallel.arguments import arguments_by_name
from fabric._parallel.context.attention import in_place_of_a_mask
from fabric.errors import UsageError

_POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_WINDOWED_LAYERS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@torch.compiler.disable
def with_whole_mask(
    model: Any, args: Any, kwargs: dict[str, Any], comm: Communicator, length: int, is_compiled: bool
) -> tuple[Any, dict[str, Any]] | None:
    """New arguments for the forward of a base model, or None if attention is right with those that it has."""
    _check_config(model, length)
    given = arguments_by_name(model, args, kwargs)
    if (window := _sliding_window(_text_model(model), length)) is not None:
        model = _text_model(model)
    padding, positions = given.get("attention_mask"), given.get("position_ids")
    if padding is not None and not (isinstance(padding, Tensor) and padding.dim() == 2):
        return None

    is_causal = given.get("is_causal", getattr(model.config, "is_causal", None))
    if is_causal is None:
        is_causal = _layers_are_causal(model)

    visible = torch.ones(1, 1, length, dtype=torch.bool, device=comm.device)
    needs_mask = False
    if padding is not None:
        visible = _whole(padding, comm, length).bool()[:, None, :]
        needs_mask = not visible.all()
    elif positions is not None and positions.dim() == 2 and not (is_causal and _keeps_cache(model, given)):
        # transformers takes a position that does not follow the one before for the start of a document.
        positions = _whole(positions, comm, length)
        documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
        is_packed = bool(documents.any())
        if is_packed and not is_causal:
            raise UsageError(
                f"{type(model).__name__} was given the positions of packed documents, which only some models without "
                "a causal mask keep apart. Say what each position sees, with an `attention_mask` of shape "
                f"(batch, 1, {length}, {length}) that you do not split."
            )
        needs_mask = is_packed
        if is_packed:
            visible = documents[:, :, None] == documents[:, None, :]
    # Compiled code cannot read values, so it may build a mask where none is needed.
    may_build_one = is_compiled or (padding is not None and padding.shape[1] == length)
    if not (needs_mask or may_build_one) and window is None:
        return None
    if is_causal is None:
        raise UsageError(
            f"The attention layers of {type(model).__name__} do not all say that they are causal, or that they are "
            "not, so its mask cannot be built for a split sequence. Use `shard` or `tensor` in place of `context`."
        )
    if not needs_mask and window is None:
        return (), given | {"attention_mask": in_place_of_a_mask(is_causal, comm.device)}
    if is_causal:
        visible = visible.expand(-1, length, -1).tril()
    mask: Any = visible[:, None]
    if window is not None:
        if not is_causal or given.get("pixel_values") is not None:
            raise UsageError(
                f"{type(model).__name__} has a sliding window, which context parallelism can split only for causal "
                "attention over text. Use `shard` or `tensor` in place of `context`."
            )
        windowed = mask.triu(1 - window)
        by_type = {"full_attention": mask if needs_mask else None, "sliding_attention": windowed}
        mask = by_type if getattr(model.config, "layer_types", None) else windowed
    return (), given | {"attention_mask": mask}


def without_mask(
    model: Any, args: Any, kwargs: dict[str, Any], device: torch.device, length: int
) -> tuple[Any, dict[str, Any]]:
    """New arguments for a forward that computes no attention, so that the model builds no mask."""
    _check_config(model, length)
    all_visible = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    return (), arguments_by_name(model, args, kwargs) | {"attention_mask": all_visible}


def _whole(tensor: Tensor, comm: Communicator, length: int) -> Tensor:
    if tensor.shape[1] == length:
        return tensor
    with comm.call("context_parallel"):
        return torch.cat(list(comm.all_gather_tensor(tensor.long().contiguous())), 1)


def _text_model(model: Any) -> Any:
    """The language model inside a multimodal one, or the model itself."""
    config = model.config.get_text_config()
    bases = (inner for inner in model.modules() if is_transformers_model(inner) and inner.base_model is inner)
    return next((inner for inner in bases if inner.config is config), model)


def _sliding_window(model: Any, length: int) -> int | None:
    """The model's window, if it is shorter than the sequence and its mask can be built here.

    A config may have a window that its model ignores or applies in another way, so this looks at what `forward` calls.
    """
    window, layer_types = getattr(model.config, "sliding_window", None), getattr(model.config, "layer_types", None)
    if not isinstance(window, int) or not 0 < window < length:
        return None
    names = inspect.unwrap(type(model).forward).__code__.co_names
    if layer_types and ("sliding_attention" not in layer_types or "dict" not in names):
        return None
    return window if "create_sliding_window_causal_mask" in names else None


def _keeps_cache(model: Any, given: dict[str, Any]) -> bool:
    """The model looks for packed documents only if it keeps no key-value cache."""
    if model.training and torch.is_grad_enabled() and getattr(model, "gradient_checkpointing", False):
        return False
    asked = given.get("use_cache")
    return bool(getattr(model.config, "use_cache", False) if asked is None else asked)


def _layers_are_causal(model: Any) -> bool | None:
    """None if they do not say, or do not agree."""
    answers = {module.is_causal for module in model.modules() if hasattr(module, "is_causal")}
    return answers.pop() if len(answers) == 1 else None


def pools_sequence(module: nn.Module) -> bool:
    """Whether this is a transformers model whose head reads one position on behalf of the whole sequence."""
    return is_transformers_model(module) and type(module).__name__.endswith(_POOLING_HEADS)


def _check_config(model: Any, length: int) -> None:
    """Refuse what depends on the whole sequence, but is not seen in the attention call."""
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or _WINDOWED_LAYERS) - {"full_attention"}
    problems = [f"{kind!r} layers" for kind in layer_types - _WINDOWED_LAYERS.keys()]
    for kind in layer_types & _WINDOWED_LAYERS.keys():
        window = getattr(config, _WINDOWED_LAYERS[kind], None)
        if window and window < length and not (kind == "sliding_attention" and _sliding_window(model, length)):
            problems.append(f"{_WINDOWED_LAYERS[kind]}={window}, which is shorter than the sequence")
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for options in (rope, *rope.values()):  # there may be one set for each type of layer
        if isinstance(options, dict) and options.get("rope_type") in ("dynamic", "longrope"):
            problems.append(f"rope_type={options['rope_type']!r}, whose frequencies follow the last position")
    # Llama 4 scales queries by positions that it counts itself. A part that is shorter than this does not show that.
    scales_queries = getattr(config, "attn_temperature_tuning", False) and not all(config.no_rope_layers)
    if scales_queries and config.floor_scale <= length:
        problems.append(f"attn_temperature_tuning, which counts positions from floor_scale={config.floor_scale} on")
    if config.is_encoder_decoder:
        problems.append("cross-attention")
    if problems:
        raise UsageError(
            f"{type(model).__name__} has {problems[0]}, and context parallelism cannot split that. "
            "Use `shard` or `tensor` in place of `context`."
        )
