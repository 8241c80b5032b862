"""The attention that converted models run with. It follows our masks and our cache, whatever the model would do."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn

from unmask.networks.hardware import attention
from unmask.networks.memory import KeyValues
from unmask.networks.pretrained.forward_context import get_forward_context

DECODER_IMPLEMENTATION = "unmask"
MASKED_LM_IMPLEMENTATION = "unmask_masked_lm"


class View:
    """What the layers of one pass attend to. Transformers hands it down to `attend` as a keyword argument.

    It is not a dataclass, since FSDP would give each layer a copy.
    """

    def __init__(
        self,
        visible: Tensor | None,
        past: Sequence[KeyValues] = (),
        source_visible: Tensor | None = None,
        encoded: Sequence[KeyValues] = (),
    ) -> None:
        """`visible` is (rows, queries or 1, keys), over the kept keys and then the pass's own. None is causal, with
        nothing kept."""
        self.visible, self.past, self.source_visible, self.encoded = visible, past, source_visible, encoded
        self.cross_layers = frozenset[nn.Module]()
        # For a masked language model, how far each query is from each key.
        self.distances: Tensor | None = None
        # What this pass computed, by layer.
        self.own, self.own_encoded = dict[int, KeyValues](), dict[int, KeyValues]()


def attend(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, *, view: View, **options: Any
) -> tuple[Tensor, None]:
    # The layers of many masked language models do not know their numbers.
    layer, visible = module.layer_idx if view.distances is None else len(view.own), view.visible
    if view.distances is not None and visible is not None and (window := options.get("sliding_window")):
        visible = visible & (view.distances < window)
    own = KeyValues(keys.type_as(values), values)  # rotary positions leave the keys in float32
    if module in view.cross_layers:
        assert view.source_visible is not None, "cross-attention runs only where there is a source"
        own = view.own_encoded[layer] = view.encoded[layer] if view.encoded else own
        keys, values, visible = own.keys, own.values, view.source_visible
    else:
        view.own[layer], keys = own, own.keys
        if view.past and visible is not None:
            keys, values = view.past[layer].followed_by(keys, values, visible.shape[-1] - query.shape[2])
    seen = attention(
        query.type_as(values),
        keys,
        values,
        None if visible is None else visible[:, None],
        dropout_p=options.get("dropout", 0.0),
        is_causal=visible is None,
        scale=options.get("scaling"),
        enable_gqa=keys.shape[1] != query.shape[1],
    )
    return seen.transpose(1, 2).contiguous(), None


def take_over_attention(model: Any) -> None:
    """Make a decoder use `attend`. Every forward pass then needs a `view`."""
    from transformers import AttentionInterface

    AttentionInterface.register(DECODER_IMPLEMENTATION, attend)
    model.set_attn_implementation(DECODER_IMPLEMENTATION)


@cache
def register_masked_lm_attention() -> str:
    """Return the name of an implementation that is `attend` given a `view`, and otherwise transformers' SDPA."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def compute_attention(*arguments: Any, **options: Any) -> Any:
        if "view" in options:
            return attend(*arguments, **options)
        return sdpa_attention_forward(*arguments, **options)

    def build_attention_mask(*arguments: Any, **options: Any) -> Any:
        context = get_forward_context()
        if context and context.skips_attention_mask:
            return None
        return sdpa_mask(*arguments, **options)

    AttentionInterface.register(MASKED_LM_IMPLEMENTATION, compute_attention)
    AttentionMaskInterface.register(MASKED_LM_IMPLEMENTATION, build_attention_mask)
    return MASKED_LM_IMPLEMENTATION
