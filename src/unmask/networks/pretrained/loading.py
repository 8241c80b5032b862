"""Loading Hugging Face models, from the hub or a folder."""

from typing import Any

import torch

from unmask.errors import UnmaskError, first_line
from unmask.networks.inference import ready_for_inference
from unmask.networks.pretrained.base import Pretrained, quiet_transformers
from unmask.networks.pretrained.decoders import Decoder, EncoderDecoder
from unmask.networks.pretrained.masked import MaskedLanguageModel
from unmask.networks.pretrained.remote import RemoteDenoiser


def load_network(
    name: str, *, strict: bool = False, trust_remote_code: bool = False, variant: str | None = None
) -> Pretrained:
    """Missing weights are an error, and under `strict` so are unexpected ones."""
    import transformers

    try:
        with quiet_transformers():
            settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
            # Stock code is preferred wherever there is some.
            is_remote = "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
            if is_remote and not trust_remote_code:
                raise TypeError("it would run code of its own. If you have read that code, add --trust-remote-code.")
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=is_remote)
            kind, auto_class = (RemoteDenoiser, "AutoModel") if is_remote else _kind_of(config)
            model, report = _load_hf_model(
                name, auto_class, config=config, trust_remote_code=is_remote, variant=variant
            )
            if missing := sorted(report["missing_keys"]):
                raise TypeError(f"it lacks trained weights for {missing[0]}. It needs a language-model head.")
            if strict and (unexpected := sorted(report["unexpected_keys"])):
                raise TypeError(f"it holds weights that its network has no place for: {unexpected[0]}.")
            return kind(model)
    except Exception as error:  # the library raises many unrelated types
        raise UnmaskError(f"Cannot load '{name}' as a model: {first_line(error)}") from None


def _load_hf_model(name: str, auto_class: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Return a float32 model with all of its weights, on every rank, and transformers' loading report."""
    import transformers
    from accelerate.utils import patch_environment

    # `accelerate launch --use_fsdp` sets this variable. Under it, transformers gives every local rank but the first
    # zeros, and expects Accelerate's FSDP wrapper, which training does not use, to broadcast the weights.
    with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        model, report = getattr(transformers, auto_class).from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options
        )
    return model, report


def _kind_of(config: Any) -> tuple[type[Pretrained], str]:
    import transformers

    if config.is_encoder_decoder:
        return EncoderDecoder, "AutoModelForSeq2SeqLM"
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        if getattr(config, "is_decoder", False):
            raise TypeError("it is set up as a decoder, so it cannot see to the right")
        return MaskedLanguageModel, "AutoModelForMaskedLM"
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return Decoder, "AutoModelForCausalLM"
    raise TypeError(f"a {config.model_type} model is not a language model such as BERT, BART or GPT-2")


def load_for_inference(name: str, auto_class: str, role: str, device: torch.device) -> tuple[Any, Any]:
    """A stock model of one of transformers' automatic classes, and its tokenizer, to which all text is text."""
    import transformers

    try:
        with quiet_transformers():
            model, report = _load_hf_model(name, auto_class, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, split_special_tokens=True
            )
    except Exception as error:  # the library raises many unrelated types
        raise UnmaskError(f"Cannot load '{name}' as the {role}: {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise UnmaskError(f"'{name}' cannot be the {role}: it lacks trained weights for {missing[0]}.")
    ready_for_inference(model)
    return model.to(device).eval(), tokenizer
