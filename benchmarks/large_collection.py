"""`python -m benchmarks.large_collection DIRECTORY` times duplicates and review at 100,000 clips.

The rows have MSR-VTT's captions, and the thumbnails and perturbed fingerprints of mini's clips.
Their embeddings are random, but each query runs the real text encoder.
"""

import base64
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import numpy as np

from benchmarks.data import get_input_paths, read_msrvtt
from capmill.collections.duplicates import find_duplicates
from capmill.collections.index_file import encode_embedding, get_index_path, write_index
from capmill.collections.rows import Caption, CaptionOptions, JournalRecord
from capmill.datasets.matching import list_video_files
from capmill.video.frame_statistics import decode_with_statistics
from capmill.video.plan import plan_windows

CLIP_COUNT, SOURCE_COUNT = 100_000, 200


def generate_records(captions: list[str]) -> Iterator[JournalRecord]:
    """Each source has 500 similar clips, as from a fixed camera."""
    files = list_video_files([str(get_input_paths()[1])])[:SOURCE_COUNT]
    sources = [decode_with_statistics(plan_windows(path, 4)[0], [], True)[2] for _, path in files]
    rng = np.random.default_rng(0)
    for index in range(CLIP_COUNT):
        source, name = sources[index % SOURCE_COUNT], f"{index // 1000}/{index}.mp4"
        cells = np.frombuffer(base64.b64decode(source.fingerprint), np.uint8)
        noisy = (cells + rng.normal(0, 10, len(cells))).clip(0, 255).astype(np.uint8)
        row = Caption(name, captions[index], start=0, end=5, confidence=rng.random(), clip_id=name)
        record = JournalRecord(row, "", 0, 1, thumbnail=source.thumbnail)
        embedding = encode_embedding(rng.standard_normal(768))
        yield replace(record, fingerprint=base64.b64encode(noisy).decode(), embedding=embedding)


def time_request(url: str, body: object = None) -> tuple[float, bytes]:
    start, data = time.perf_counter(), json.dumps(body).encode() if body else None
    content = urlopen(Request(url, data, {"Content-Type": "application/json"})).read()
    return time.perf_counter() - start, content


def time_server(queries: list[str]) -> None:
    start, command = time.perf_counter(), [sys.executable, "-m", "capmill", "review", "large"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            time_request(f"{url}summary")
            print(f"start: {time.perf_counter() - start:.1f} s")
            seconds = []
            for query in queries:  # the two requests that the page makes
                first, content = time_request(f"{url}indices?{urlencode({'query': query})}")
                page = urlencode({"index": json.loads(content)[:48]}, doseq=True)
                second, content = time_request(f"{url}clips?{page}")
                seconds.append(first + second)
            print(f"query: median {statistics.median(seconds):.3f} s, slowest {max(seconds):.3f} s")
            clip = json.loads(content)[0]
            decision = {"expected": clip, "decision": {"review": "rejected"}}
            print(
                f"decision: {time_request(url + 'clips/' + str(clip['index']), decision)[0]:.3f} s"
            )
            print(
                *(
                    line
                    for line in Path(f"/proc/{server.pid}/status").read_text().splitlines()
                    if "HWM" in line
                )
            )
        finally:
            server.terminate()


def main(directory: Path) -> None:
    captions = [caption for clip in read_msrvtt().clips for caption in clip.captions]
    records, start = list(generate_records(captions)), time.perf_counter()
    print(f"duplicates: {len(find_duplicates(records)):,} in {time.perf_counter() - start:.1f} s")
    directory.mkdir()
    os.chdir(directory)
    Path("config.yaml").write_text("collections: {large: {videos: videos}}")
    write_index(get_index_path("large"), records, CaptionOptions())
    time_server(captions[CLIP_COUNT::3000][:30])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
