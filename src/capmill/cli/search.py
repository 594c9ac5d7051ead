"""capmill search"""

import json

from capmill.cli.caption import format_row
from capmill.collections.rows import CaptionOptions
from capmill.collections.writers import to_json_row
from capmill.inference.collection_search import Collection
from capmill.runtime.program import defer_garbage_collection
from capmill.runtime.progress import log


def run(collection: str, query: list[str], top_k: int, as_json: bool) -> None:
    with defer_garbage_collection():
        opened = Collection(collection)
        results = opened.search(" ".join(query), top_k)
    options = CaptionOptions(shots=opened.searcher.is_segmented)
    if as_json:
        print(
            json.dumps(
                [to_json_row(r.row, options) | {"score": r.score} for r in results], indent=1
            )
        )
    elif not results:
        log.info("No clip matches.")
    for result in () if as_json else results:
        print(f"{result.score:.2f}\t{format_row(result.row, options)}")
