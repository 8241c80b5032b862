"""The reader for each table format, and the rows of Arrow data, FASTA files and Python objects."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from unmask.data.context import ReadContext, Rows, number_rows
from unmask.data.delimited import read_delimited
from unmask.data.files import open_bytes, read_lines
from unmask.data.json_files import read_json, read_json_lines
from unmask.data.spreadsheets import read_workbook
from unmask.errors import UnmaskError, first_line, from_extra

Reader = Callable[[Path, ReadContext], Rows]

ARROW_BATCH_ROWS = 1024


def replace_class_indices(rows: Iterable[Any], features: Mapping[str, Any]) -> Iterable[Any]:
    """Replace the index in each `ClassLabel` column of `features` with its name, and -1 with None."""
    classes = {key: dict(enumerate(feature.names)) for key, feature in features.items() if hasattr(feature, "names")}
    if not classes:
        return rows
    return (row | {key: names.get(row[key]) for key, names in classes.items()} for row in rows)


def iterate_objects(data: Any) -> Iterable[Any]:
    """Return the rows of a list, an iterator, a data frame or a `datasets.Dataset`."""
    if hasattr(data, "iterrows"):
        rows: list[Any] = data.astype(object).where(data.notna(), None).to_dict("records")
        return rows
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise UnmaskError(f"Expected a path, a list, a data frame or one data set split, not {type(data).__name__}.")
    return replace_class_indices(data, getattr(data, "features", None) or {})


def _convert_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema, path: Path) -> Rows:
    rows: Iterable[Any] = (row for batch in batches for row in batch.to_pylist())
    if b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
        from datasets import Features

        rows = replace_class_indices(rows, Features.from_arrow_schema(schema))
    return number_rows(rows, path)


def read_parquet(path: Path, context: ReadContext) -> Rows:
    with open_bytes(path) as stream:
        try:
            file = pq.ParquetFile(stream)
            yield from _convert_batches(file.iter_batches(ARROW_BATCH_ROWS), file.schema_arrow, path)
        except pa.ArrowException as error:
            raise UnmaskError(f"{path} is not a Parquet file: {first_line(error)}") from None


def read_arrow(path: Path, context: ReadContext) -> Rows:
    """Read the Arrow stream that `Dataset.save_to_disk` writes."""
    with open_bytes(path) as stream:
        try:
            reader = pa.ipc.open_stream(stream)
            yield from _convert_batches(reader, reader.schema, path)
        except pa.ArrowException as error:
            raise UnmaskError(f"{path} is not an Arrow stream: {first_line(error)}") from None


def read_fasta(path: Path, context: ReadContext) -> Rows:
    parse_records = from_extra("Bio.SeqIO.FastaIO", "fasta", "Reading FASTA").SimpleFastaParser
    lines = (line for line in read_lines(path, context.encoding) if line.strip() and not line.startswith(";"))
    rows = ({"text": sequence, "description": description} for description, sequence in parse_records(lines))
    return number_rows(rows, path, "sequence")


READERS: dict[str, Reader] = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "json": read_json,
    "jsonl": read_json_lines,
    "ndjson": read_json_lines,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "xlsx": read_workbook,
    "xlsm": read_workbook,
    **dict.fromkeys(("fasta", "fa", "fas", "faa", "fna"), read_fasta),
}
