"""Selecting one split among the files of a directory, the sheets of a workbook or the lists of a JSON object."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import PurePath

from unmask.data.context import ReadContext, Split
from unmask.data.report import format_names
from unmask.errors import UnmaskError

SPLIT_PREFERENCES: dict[Split, tuple[Split, ...]] = {
    "train": ("train",),
    "validation": ("validation", "test"),
    "test": ("test", "validation"),
}
# With this many names that have no split, and fewer that have the requested one, names are titles of documents.
MIN_DOCUMENT_COUNT = 20
# Published names that the keywords of `datasets` miss.
EXTRA_KEYWORDS = {"validation": ["newsdev", "devtest"], "test": ["newstest", "testa", "testb", "heldout", "holdout"]}
WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[^\w.-]")


@cache
def _compile_split_patterns() -> dict[str, re.Pattern[str]]:
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    patterns = {}
    for split, keywords in SPLIT_KEYWORDS.items():
        alternatives = "|".join([*keywords, *EXTRA_KEYWORDS.get(str(split), [])])
        patterns[str(split)] = re.compile(
            rf"(^|[{NON_WORDS_CHARS}])[xy]?({alternatives})(set|data)?($|[{NON_WORDS_CHARS}])", re.IGNORECASE
        )
    return patterns


def infer_split(path_parts: Sequence[str]) -> str | None:
    """Return the split that a path names. A held-out split in any part takes precedence over `train`.

    A part that names `train` with another split, such as `train_test_split`, names none.
    """
    path_splits = set()
    for part in path_parts:
        words = WORD_BOUNDARY.sub("_", part)
        part_splits = {split for split, pattern in _compile_split_patterns().items() if pattern.search(words)}
        if "train" not in part_splits or len(part_splits) == 1:
            path_splits |= part_splits
    return next((split for split in ("test", "validation", "train") if split in path_splits), None)


def _is_split_name(part: str) -> bool:
    """Whether `part` is a split's name with no other word, as in `test-00000-of-00001.parquet`."""
    words = [word for word in re.findall(r"[^\W\d_]+", part.partition(".")[0]) if word != "of"]
    return len(words) == 1 and infer_split(words) is not None


def select_split(names: Sequence[str], context: ReadContext, location: object) -> list[str]:
    """Return the `names` that belong to `context.split`, and report the others.

    Args:
        names: Relative paths, or names of sheets or lists.
        context: Gives the split, and receives the report.
        location: The directory or file, for error messages.
    """
    if len(names) < 2:
        return list(names)
    all_parts = [PurePath(name).parts for name in names]
    shared_part_count = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*all_parts, strict=False))))
    splits = {name: infer_split(parts[shared_part_count:]) for name, parts in zip(names, all_parts, strict=True)}
    split_names = list(splits.values())
    split = next((split for split in SPLIT_PREFERENCES[context.split] if split in split_names), None)
    has_exact_name = any(
        splits[name] == split and any(map(_is_split_name, parts[shared_part_count:]))
        for name, parts in zip(names, all_parts, strict=True)
    )
    is_collection = split_names.count(None) >= max(MIN_DOCUMENT_COUNT, split_names.count(split))
    if context.split == "train" and (is_collection or (not has_exact_name and {*split_names} <= {None, "train"})):
        selected_splits = {None, "train"}
    elif is_collection and not has_exact_name:
        selected_splits = {*split_names}
    elif split or None in split_names:
        selected_splits = {split}
    elif len(set(split_names)) == 1:
        selected_splits = {*split_names}
    else:
        raise UnmaskError(f"{location} has no {context.split} split among {format_names(names)}. Name one file.")
    for name, name_split in splits.items():
        if name_split not in selected_splits:
            reason = f"as the {name_split} split" if name_split else f"as not part of the {split} split"
            context.report.unused_files[reason].append(name)
    return [name for name in names if splits[name] in selected_splits]
