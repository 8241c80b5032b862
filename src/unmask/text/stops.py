"""Ending a text where one of some strings first occurs."""

from collections.abc import Sequence


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Up to the stop that is completed first, so that a text is cut in the same place however it arrives."""
    found = [(start + len(stop), start) for stop in stops if stop and (start := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else text


def clear_of_stops(text: str, stops: Sequence[str]) -> str:
    """The part of an unfinished text that no stop can cut, whatever follows."""
    unsure = (size for stop in stops for size in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:size]))
    return text[: len(text) - max(unsure, default=0)]
