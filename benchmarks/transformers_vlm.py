"""The transformers backend at paragraph length, against a one-clip transformers loop.

Both sides have the same weights, frames, timestamps and precision. capmill runs as in the middle of
a long job, without the smaller batches with which a job starts.
"""

from pathlib import Path

import numpy as np
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.data import get_input_paths
from benchmarks.workloads import DEVICE, Side
from capmill.datasets.corpus import Clip
from capmill.datasets.matching import list_video_files
from capmill.features.backbones.pixels import Pixels
from capmill.inference.captioner import Captioner
from capmill.inference.loader import ClipLoader, LoadedClip
from capmill.inference.pipeline import predict_batches
from capmill.runtime.device import select_precision
from capmill.settings.registry import BACKBONES
from capmill.settings.vlm import UNTRAINED_TOKENS
from capmill.storage.hub import fetch_snapshot
from capmill.video.plan import plan_windows
from capmill.video.views import decode_views

PROMPT = "Describe the video in detail."
_ENTRY = BACKBONES["smolvlm-500m"]
_FRAME_COUNT, _VIDEO_COUNT = 4, 8 if DEVICE.type == "cpu" else 64


class PlainCaptioner:
    def __init__(self, directory: Path, precision: str) -> None:
        self.processor = AutoProcessor.from_pretrained(directory)
        model = AutoModelForImageTextToText.from_pretrained(directory, dtype=precision)
        self.model = model.to(DEVICE)

    def caption_video(self, path: str) -> str:
        [plan] = plan_windows(path, _FRAME_COUNT)
        [frames], _ = decode_views(plan, [Pixels.view])
        duration = plan.end - plan.start
        metadata = {
            "fps": plan.rate,
            "frames_indices": ((np.array(plan.times) - plan.start) * plan.rate).tolist(),
            "total_num_frames": plan.last + 1,
            "duration": duration,
        }
        content = [{"type": "video", "video": frames[:, 0]}, {"type": "text", "text": PROMPT}]
        model_inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"do_sample_frames": False, "video_metadata": [metadata]},
        ).to(DEVICE, dtype=self.model.dtype)
        [tokens] = self.model.generate(**model_inputs, max_new_tokens=UNTRAINED_TOKENS)
        reply = tokens[model_inputs.input_ids.shape[1] :]
        return self.processor.decode(reply, skip_special_tokens=True)


def caption_batches(captioner: Captioner, paths: list[str]) -> list[str]:
    clips = (LoadedClip(Clip(path, None, [], path)) for path in paths)
    with ClipLoader(captioner.streams, captioner.extractor) as loader:
        batches = predict_batches(captioner.decoder, loader, clips, start_index=_VIDEO_COUNT)
        return [prediction.ranking.best.text for batch in batches for prediction in batch]


def list_paths() -> list[str]:
    return [str(path) for _, path in list_video_files([str(get_input_paths()[1])])][:_VIDEO_COUNT]


def caption_hf(ours: bool, scratch: Path) -> Side:
    precision, paths = select_precision("auto", DEVICE), list_paths()
    directory = fetch_snapshot(str(_ENTRY.hub), _ENTRY.revision)
    if ours:
        captioner = Captioner.load(directory, prompt=PROMPT, frames=_FRAME_COUNT)
        return Side(lambda: len(caption_batches(captioner, paths)), precision)
    plain = PlainCaptioner(directory, precision)
    return Side(lambda: len([plain.caption_video(path) for path in paths]), precision)
