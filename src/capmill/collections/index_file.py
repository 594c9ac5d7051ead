"""A collection's rows, thumbnails and embeddings in one SQLite file, for search and review.

It is derived from the shards, and holds the model's captions: corrections are applied on reading.
"""

import base64
import json
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from capmill.collections.rows import CaptionOptions, JournalRecord
from capmill.collections.writers import encode_text, to_json_row
from capmill.features.spec import Weights
from capmill.runtime.errors import CapmillError
from capmill.storage.files import write_atomically
from capmill.text.search_words import split_search_words

FORMAT = 1
# Journals hold these embeddings. SigLIP 2 has the architecture of the backbone `siglip`.
EMBEDDING_POINTS = 4
EMBEDDING_WEIGHTS = Weights(
    backbone="siglip",
    hub="google/siglip2-base-patch16-224",
    revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
)
_SCHEMA = f"""
PRAGMA user_version = {FORMAT}; PRAGMA journal_mode = OFF;
CREATE TABLE settings (is_segmented);
CREATE TABLE clips (
    id INTEGER PRIMARY KEY, video, is_whole, confidence, is_failed, is_flagged,
    caption_words, transcript_words, path_words, row
);
CREATE TABLE thumbnails (id INTEGER PRIMARY KEY, webp);
CREATE TABLE embeddings (id INTEGER PRIMARY KEY, vector);
"""


def get_index_path(collection: str) -> Path:
    return Path("results", collection, "_index.sqlite")


def encode_embedding(vector: np.ndarray) -> str:
    """The unit vector as little-endian float16, in base 64."""
    return base64.b64encode((vector / np.linalg.norm(vector)).astype("<f2").tobytes()).decode()


def join_search_words(text: str | None) -> str:
    """The outer spaces let a substring search match whole words."""
    return f" {' '.join(split_search_words(text or ''))} "


def write_index(path: Path, records: Iterable[JournalRecord], options: CaptionOptions) -> None:
    with write_atomically(path) as partial, closing(sqlite3.connect(partial)) as database:
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO settings VALUES (?)", [options.is_segmented])
        for index, record in enumerate(records):
            row = record.caption
            words = map(join_search_words, (row.caption, row.transcript, row.video))
            values = to_json_row(row, options) | {"start": row.start, "end": row.end}
            state = record.count == 1, row.confidence, bool(row.error), bool(row.flags)
            database.execute(
                "INSERT INTO clips VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [index, encode_text(row.video).decode(), *state, *words, json.dumps(values)],
            )
            for table, text in {
                "thumbnails": record.thumbnail,
                "embeddings": record.embedding,
            }.items():
                if text:
                    database.execute(
                        f"INSERT INTO {table} VALUES (?, ?)", [index, base64.b64decode(text)]
                    )
        database.commit()


def open_index(collection: str) -> sqlite3.Connection:
    """The caller serialises its threads' use of the connection."""
    path = get_index_path(collection)
    remedy = f"Run: snakemake --cores all results/{collection}_captions.csv"
    if not path.exists():
        raise CapmillError(f"The collection '{collection}' has no results here yet. {remedy}")
    database = sqlite3.connect(
        f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False
    )
    try:
        (version,) = database.execute("PRAGMA user_version").fetchone()
    except sqlite3.DatabaseError:
        version = None
    if version != FORMAT:
        raise CapmillError(f"{path} is damaged, or from another release. Delete it. {remedy}")
    return database
