"""Linear layers that keep a second copy of their weights in the form that multiplies fastest."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.errors import UnmaskError
from unmask.networks.hardware import has_bf16

# Below this many weights there is nothing to gain.
SMALLEST_WEIGHT = 1 << 18
CAN_PACK = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class _ConvertedWeights(NamedTuple):
    cache_key: tuple[int, int, bool]
    weight: Tensor
    bias: Tensor | None


class _ReadyLinear(nn.Linear):
    """An ordinary product converts its weights on every call, to bf16 and to the blocked layout of the CPU's kernel.
    With few rows that is a quarter of the work, so here it is done once. And in float32, the ordinary product does
    not use AVX-512 on AMD's processors."""

    _converted: _ConvertedWeights | None = None
    """Replaced as a whole and read once per call, because threads may use different precisions."""

    @property
    def matrix(self) -> Tensor:
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        in_bf16 = has_bf16(input.device) and torch.is_autocast_enabled(input.device.type)
        packs = CAN_PACK and input.is_cpu
        if torch.is_grad_enabled() or not (in_bf16 or packs):
            return F.linear(input, self.matrix, self.bias)
        if not input.numel():  # a head that is skipped must not have its weights converted
            return input.new_empty(*input.shape[:-1], len(self.matrix))
        cache_key = (self.weight.data_ptr(), self.weight._version, in_bf16)
        dtype = torch.bfloat16 if in_bf16 else None
        converted = self._converted
        if converted is None or converted.cache_key != cache_key:
            weight = self.matrix.contiguous().to(dtype)
            if packs:
                weight = torch.ops.mkldnn._reorder_linear_weight(weight)
            bias = None if self.bias is None else self.bias.data.to(dtype)
            converted = _ConvertedWeights(cache_key, weight, bias)
            self._converted = converted
        if not packs:
            return F.linear(input, converted.weight, converted.bias)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            input.to(dtype), converted.weight, converted.bias, "none", [], ""
        )
        return output


class _ReadyTransposed(_ReadyLinear):
    @property
    def matrix(self) -> Tensor:
        return self.weight.T

    def extra_repr(self) -> str:
        return ""


class _Int8Linear(nn.Module):
    """Weights with a scale for each output, and inputs with one for each token. One scale for a whole batch would
    lose every token beside the few that have huge entries."""

    bias: Tensor | None

    def quantize_weight(self, matrix: Tensor) -> None:
        """Store `matrix`, [out_features, in_features], in int8."""
        # Without dot-product instructions, pairs of products are added in 16 bits, which full weights would overflow.
        top = 127 if torch.cpu._is_vnni_supported() else 63
        scales = matrix.abs().amax(1).clamp(min=1e-12) / top
        packed = torch.ops.onednn.qlinear_prepack((matrix / scales[:, None]).round().to(torch.int8).contiguous(), None)
        self._operands, self._middle = (packed, scales, torch.zeros(len(scales), dtype=torch.long)), torch.tensor(128.5)

    def forward(self, input: Tensor) -> Tensor:
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        scales = input.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12).div_(127)
        steps = torch.addcdiv(self._middle, input, scales).to(torch.uint8).contiguous()
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            steps, 1.0, 128, *self._operands, None, 1.0, 0, dtype, "none", [], ""
        ).mul_(scales.to(dtype))
        return output if self.bias is None else output.add_(self.bias.data.to(dtype))


def use_int8(blocks: Sequence[nn.Module], device: torch.device) -> None:
    """For the large products in these layers, which are `ready_for_inference`. The head is left as it is."""
    if not (device.type == "cpu" and CAN_PACK):
        raise UnmaskError("--int8 needs an x86 CPU with AVX2, as the device.")
    layers = [module for block in blocks for module in block.modules() if isinstance(module, _ReadyLinear)]
    if not layers:
        raise UnmaskError("This network is too small to gain from --int8.")
    for layer in dict.fromkeys(layers):
        matrix = layer.matrix.data
        layer._converted = None
        layer.__class__ = _Int8Linear  # type: ignore[assignment]  # In place, so that the layer keeps its hooks.
        cast(_Int8Linear, layer).quantize_weight(matrix)


def is_rounded(network: nn.Module) -> bool:
    return any(isinstance(module, _Int8Linear) for module in network.modules())


def ready_for_inference(network: nn.Module) -> None:
    for module in network.modules():
        if type(module).__name__ == "Conv1D":  # GPT-2's linear layer, whose weight is stored transposed
            module.__class__ = _ReadyTransposed
        elif type(module) is nn.Linear and module.weight.numel() >= SMALLEST_WEIGHT:
            module.__class__ = _ReadyLinear
