"""transformers' style `"mla_kv_a_proj"`, for DeepSeek's multi-head latent attention.

That layer stays whole. The last of its output features are a rotary key, which all heads use directly. A rank has only
some heads, and so only a term of that key's gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ParallelStyle
from typing_extensions import override

from fabric._core.tensors.shards import is_sharded


class SharedRotaryKey(ParallelStyle):
    """Sums the gradient of the rotary key of one attention module over the ranks."""

    def __init__(self, attention: Any) -> None:
        self._attention = attention

    @override
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._mesh = device_mesh
        module.register_forward_hook(self._sum_gradient)
        return module

    def _sum_gradient(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        attention = self._attention
        has_all_heads = not any(map(is_sharded, attention.kv_b_proj.parameters()))  # as inside `full_parameters`
        if has_all_heads or not output.requires_grad:
            return output
        latent, key = output.tensor_split([-attention.qk_rope_head_dim], dim=-1)
        key = DTensor.from_local(key, self._mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        return torch.cat([latent, key], dim=-1)
