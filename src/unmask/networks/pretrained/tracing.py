"""Finding the layers after a model's last attention, which need to compute only the requested positions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode


class _LayerTracer(TorchFunctionMode):
    """Partitions the recorded layers by whether an attention call followed them."""

    def __init__(self) -> None:
        super().__init__()
        self.early_layers: set[nn.Module] = set()
        self.late_layers: set[nn.Module] = set()

    def record_layer(self, module: nn.Module, inputs: object) -> None:
        self.late_layers.add(module)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            self.early_layers.update(self.late_layers)
            self.late_layers.clear()
        return func(*args, **(kwargs or {}))


def find_layers_after_last_attention(model: nn.Module, run_forward: Callable[[], object]) -> set[nn.Module]:
    """Return the linear layers of `model` that `run_forward` calls only after its last attention.

    It registers temporary hooks, so no other thread may be using `model`.
    """
    tracer = _LayerTracer()
    with ExitStack() as hooks, tracer:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(tracer.record_layer))
        run_forward()
    return tracer.late_layers - tracer.early_layers
