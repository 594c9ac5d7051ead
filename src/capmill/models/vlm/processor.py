"""A transformers processor, configured to turn clips into prompts and captions into tokens."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from PIL import Image

from capmill.models.vlm.repetition import SPACE_MARKS
from capmill.models.vlm.sentences import strip_reasoning

# The processors' options that cut one image into a dozen tiles, which is meant for documents.
_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_THINK = "<think>"
_SENTINEL = "\ue000"  # marks the caption's position in the rendered template
_FRAME_RATE = 1000  # processors compute a timestamp as index / rate, so indices are milliseconds


class ChatProcessor:
    def __init__(self, processor: Any, prompt: str, frame_count: int) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        self._added_pattern = _compile_alternatives([token.content for token in added_tokens])
        self._special_pattern = _compile_alternatives(
            [token.content for token in added_tokens if token.special]
        )
        self.takes_video = self._check_video_support()
        media = ["video"] if self.takes_video else ["image"] * frame_count
        self._media = media
        text = self._render_request(prompt)
        before, _, after = self._render_template(media, prompt, _SENTINEL).partition(_SENTINEL)
        self._separator = " " if before.endswith(" ") and not text[-1].isspace() else ""
        end = self._added_pattern.search(after)
        self.end_token: int = self.tokenizer.convert_tokens_to_ids(
            end[0] if end else self.tokenizer.eos_token
        )

    def _render_request(self, prompt: str) -> str:
        text = self._render_template(self._media, prompt)
        # Some templates open a reasoning block whatever `enable_thinking` says.
        return text + ("\n</think>\n\n" if text.rstrip().endswith(_THINK) else "")

    def encode_clips(
        self, videos: Sequence[np.ndarray], times: Sequence[Sequence[float]], prompts: Sequence[str]
    ) -> Any:
        """Return left-padded model inputs. Each video is uint8 (frames, height, width, 3)."""
        images = self.processor.image_processor
        media: dict[str, Any]
        if self.takes_video:
            options = {"do_sample_frames": False, "input_data_format": "channels_last"}
            # InternVL's video processor defaults to a size that its vision tower does not take.
            if images.size and images.size.get("height"):
                options["size"] = {side: images.size[side] for side in ("height", "width")}
            clips, metadata = zip(*map(self._describe_video, videos, times), strict=True)
            media = {"videos": list(clips), "video_metadata": list(metadata), **options}
        else:
            media = {"images": [list(map(Image.fromarray, video)) for video in videos]}
            media |= {option: False for option in _TILING_OPTIONS if hasattr(images, option)}
        bos_token, texts = self.tokenizer.bos_token, list(map(self._render_request, prompts))
        return self.processor(
            text=texts,
            **media,
            add_special_tokens=not (bos_token and texts[0].startswith(bos_token)),
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )

    def encode_captions(self, captions: Sequence[str]) -> list[list[int]]:
        """Return each caption's target tokens, including `end_token`."""
        texts = [self._separator + self._escape_added_tokens(" ".join(c.split())) for c in captions]
        encoded = self.tokenizer(texts, add_special_tokens=False).input_ids
        return [[*tokens, self.end_token] for tokens in encoded]

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        """Return the reply without its reasoning, whose delimiters may be special tokens."""
        text = self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        return " ".join(self._special_pattern.sub("", strip_reasoning(text)).split())

    def starts_word(self, token: int) -> bool:
        return (self.tokenizer.convert_ids_to_tokens(token) or "").startswith(SPACE_MARKS)

    def _describe_video(self, frames: np.ndarray, times: Sequence[float]) -> tuple[Any, Any]:
        """Return the frames, repeated to fill one temporal patch if need be, and their metadata."""
        min_count = getattr(self.processor.video_processor, "temporal_patch_size", None) or 1
        indices = np.minimum(np.arange(max(len(frames), min_count)), len(frames) - 1)
        duration = times[0] + times[-1]  # the frames are the midpoints of equal spans
        return frames[indices], {
            "fps": _FRAME_RATE,
            "frames_indices": [round(times[index] * _FRAME_RATE) for index in indices],
            "total_num_frames": max(round(duration * _FRAME_RATE), 1),
            "duration": duration,
        }

    def _check_video_support(self) -> bool:
        video_token = getattr(self.processor, "video_token", None)
        if not (video_token and getattr(self.processor, "video_processor", None)):
            return False
        try:
            return video_token in self._render_template(["video"], "")
        except TemplateError:
            return False

    def _render_template(self, media: list[str], prompt: str, reply: str | None = None) -> str:
        text = self._escape_added_tokens(prompt)
        content = [*({"type": kind} for kind in media), {"type": "text", "text": text}]
        messages = [{"role": "user", "content": content}]
        if reply:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=not reply, enable_thinking=False
        )

    def _escape_added_tokens(self, text: str) -> str:
        """Insert a zero-width space into each added token, so that it is tokenised as text."""
        return self._added_pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def _compile_alternatives(tokens: list[str]) -> re.Pattern[str]:
    escaped = [re.escape(token) for token in tokens if len(token.strip()) > 1]
    return re.compile("|".join(escaped) or "(?!)")
