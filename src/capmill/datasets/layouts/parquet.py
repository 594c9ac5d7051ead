"""Parquet, in which the Hugging Face hub keeps most tables."""

from pathlib import Path

from capmill.datasets.layouts.base import Listing
from capmill.datasets.layouts.json_files import read_records
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

MAX_VALUES = 50_000_000


def read_parquet(path: Path, settings: Annotations) -> Listing:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            # Binary columns hold videos or thumbnails, which could exhaust memory.
            columns = {
                index: column.path
                for index, column in enumerate(file.schema)
                if column.physical_type != "BYTE_ARRAY" or column.logical_type.type != "NONE"
            }
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            count = sum(group.column(index).num_values for group in groups for index in columns)
            if count > MAX_VALUES:
                raise CapmillError(
                    f"{path} holds {count:,} values, and the limit is {MAX_VALUES:,}. Drop the "
                    "columns that are not needed, or divide it into several files."
                )
            records = file.read(list(columns.values()), use_threads=False).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise CapmillError(f"{path} cannot be read as Parquet ({error}).") from None
    listing = read_records(records, settings, str(path))
    listing.is_table = True
    return listing
