"""A model for lm-evaluation-harness. Importing this package registers it as `unmask`."""

from unmask.errors import from_extra

# The harness registers its built-in models only while its registry is empty, so they must be imported first.
from_extra("lm_eval.models", "harness", "The harness")

from unmask.harness.language_model import UnmaskLM  # noqa: E402

__all__ = ["UnmaskLM"]
