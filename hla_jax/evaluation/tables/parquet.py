"""Reads Parquet, with pyarrow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from hla_jax.errors import PromptError, failure_text
from hla_jax.evaluation.tables.records import (
    MAX_FILE_MIB,
    Record,
    is_blank,
    require_package,
    require_rows,
    require_size,
)

_BATCH_ROWS = 32  # few, because a value that is stored once may be repeated in every row


def parquet_records(file: Path, data: BinaryIO) -> Iterator[Record]:
    require_package(file, "pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(data)
        require_rows(file, table.metadata.num_rows)
        stated = sum(table.metadata.row_group(at).total_byte_size for at in range(table.num_row_groups))
        require_size(file, stated, MAX_FILE_MIB, "unpacked Parquet")
        names, number, size = tuple(table.schema_arrow.names), 0, 0
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            require_size(file, size := size + batch.nbytes, MAX_FILE_MIB, "unpacked Parquet")
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                if not all(map(is_blank, values)):
                    yield Record(number, "row", names, values)
    except PromptError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as cause:
        raise PromptError(f"{file} is damaged or cut short: {failure_text(cause)}") from None


def _values(column: Any) -> list[Any]:
    if column.type == "float32":  # through text, or 0.1 would become 0.10000000149
        column = column.cast("string").cast("float64")
    return column.to_pylist()
