"""Captioning through a server with 200 ms of latency and 64 slots, against a plain script."""

import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import cv2
import openai

from benchmarks.data import get_input_paths
from benchmarks.workloads import Side
from capmill import Captioner
from capmill.datasets.matching import list_video_files
from capmill.settings.vlm import PROMPT

CLIP_COUNT, SLOT_COUNT, FRAME_COUNT = 600, 64, 4


def caption_with_script(client: openai.OpenAI, path: str) -> str | None:
    video, content = cv2.VideoCapture(path), []
    frame_count = video.get(cv2.CAP_PROP_FRAME_COUNT)
    for index in range(FRAME_COUNT):
        video.set(cv2.CAP_PROP_POS_FRAMES, int((index + 0.5) * frame_count / FRAME_COUNT))
        _, frame = video.read()
        if (scale := 512 / max(frame.shape[:2])) < 1:
            frame = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        _, jpeg = cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 90])
        url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": PROMPT}]}]
    reply = client.chat.completions.create(model="mock", messages=messages, max_tokens=256)
    return reply.choices[0].message.content


def caption_server(ours: bool, scratch: Path) -> Side:
    command = [sys.executable, "-m", "benchmarks.mock_server"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    base_url = server.stdout.readline().strip()
    files = cycle(path for _, path in list_video_files([str(get_input_paths()[1])]))
    captioner = Captioner.load("openai/mock", base_url=base_url, concurrency=SLOT_COUNT)
    client = openai.OpenAI(base_url=base_url, api_key="none")

    def caption_clips() -> int:
        assert server.poll() is None
        paths = list(islice(files, CLIP_COUNT))
        if ours:
            return sum(row.caption is not None for row in captioner.stream(paths))
        with ThreadPoolExecutor(SLOT_COUNT) as pool:
            return sum(map(bool, pool.map(lambda path: caption_with_script(client, path), paths)))

    return Side(caption_clips)
