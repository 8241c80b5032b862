"""Selecting the data files of a directory."""

from pathlib import Path

from unmask.data.context import ReadContext
from unmask.data.files import get_file_format, is_hidden
from unmask.data.splits import select_split
from unmask.data.tables import READERS
from unmask.errors import UnmaskError

DATA_FORMATS = {"txt", "text", "md", "rst", *READERS}
DOCUMENTATION_PREFIXES = ("readme", "license", "licence")
# `Dataset.save_to_disk` and `Dataset.map` write these beside the files that `datasets` itself ignores.
DATASET_STATE_FILE = "state.json"
DATASET_CACHE_PATTERN = "cache-*.arrow"


def select_data_files(directory: Path, context: ReadContext) -> list[Path]:
    """Return the texts and tables of the requested split below `directory`, and report the other files.

    A directory with no known extension, such as one of source code, is read whole.
    """
    from datasets.data_files import FILES_TO_IGNORE

    relative_paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    all_paths = sorted(path for path in relative_paths if not is_hidden(path))
    metadata_names = {*FILES_TO_IGNORE, DATASET_STATE_FILE}
    candidates = [
        path
        for path in all_paths
        if not path.name.casefold().startswith(DOCUMENTATION_PREFIXES)
        and path.name not in metadata_names
        and not path.match(DATASET_CACHE_PATTERN)
    ]
    data_paths = [path for path in candidates if get_file_format(directory / path) in DATA_FORMATS] or candidates
    if not data_paths:
        raise UnmaskError(f"{directory} holds no text files.")
    for path in sorted(set(all_paths) - set(data_paths)):
        context.report.unused_files["as not a data file"].append(path.as_posix())
    return [directory / name for name in select_split([path.as_posix() for path in data_paths], context, directory)]
