"""Reporting texts that exceed the maximum length of a classifier or a judge."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)


class TruncationReporter:
    """Logs at most one warning. Create one for each user call, however many batches that call scores.

    Args:
        role: What the model is used as, such as "classifier".
        max_length: The model's maximum number of input tokens, special tokens included.
    """

    def __init__(self, role: str, max_length: int) -> None:
        self._role = role
        self._max_length = max_length
        self._has_warned = False

    def check_lengths(self, token_counts: Iterable[int]) -> None:
        """Warn if any of `token_counts`, which include special tokens, exceeds `max_length`."""
        if self._has_warned:
            return
        max_token_count = max(token_counts, default=0)
        if max_token_count > self._max_length:
            self._has_warned = True
            log.warning(
                "A text of %d tokens exceeds the %s's maximum length. Its inputs are truncated to %d tokens.",
                max_token_count,
                self._role,
                self._max_length,
            )
