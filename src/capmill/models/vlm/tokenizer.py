"""Tokenisation for SmolVLM: the chat template, the frame tokens, the prompt and the captions."""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from capmill.models.vlm.repetition import SPACE_MARKS

_IMAGE, _END = "<image>", "<end_of_utterance>"
_FRAME = "<fake_token_around_image><global-img>{}<fake_token_around_image>"
_SENTINEL = "\0"  # marks the prompt's position in the rendered template


class ChatTokenizer:
    def __init__(self, directory: Path) -> None:
        definition = (directory / "tokenizer.json").read_text(encoding="utf-8")
        # The second encodes the strings of special tokens as ordinary text.
        self.tokenizer, self._literal_tokenizer = map(Tokenizer.from_str, [definition] * 2)
        self._literal_tokenizer.encode_special_tokens = True
        for tokenizer in (self.tokenizer, self._literal_tokenizer):
            tokenizer.no_padding()
            tokenizer.no_truncation()
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = environment.from_string(_read_chat_template(directory))
        [self.image], [self.end], [self.full_stop] = self._encode_texts([_IMAGE, _END, "."], False)

    def encode_prompt(self, prompt: str, frame_count: int, tokens_per_frame: int) -> list[int]:
        """Return the tokens that precede the caption, with `image` for each visual token."""
        content = [{"type": "image"}] * frame_count + [{"type": "text", "text": _SENTINEL}]
        messages = [{"role": "user", "content": content}]
        text = self.template.render(messages=messages, add_generation_prompt=True)
        pieces = text.replace(_IMAGE, _FRAME.format(_IMAGE * tokens_per_frame)).split(_SENTINEL)
        prefix, suffix = self._encode_texts(pieces, literal=False)
        return prefix + self._encode_texts([prompt])[0] + suffix

    def encode_captions(self, captions: Sequence[str]) -> list[list[int]]:
        """Return each caption's target tokens, including `end`."""
        spaced = [" " + " ".join(text.split()) for text in captions]
        return [[*tokens, self.end] for tokens in self._encode_texts(spaced)]

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return " ".join(self.tokenizer.decode(list(tokens)).split())

    def starts_word(self, token: int) -> bool:
        return (self.tokenizer.id_to_token(token) or "").startswith(SPACE_MARKS)

    def list_word_starts(self) -> list[int]:
        """Return the tokens that cannot continue a word."""
        pieces = self.tokenizer.get_vocab().items()
        return [token for piece, token in pieces if piece.startswith((*SPACE_MARKS, ","))]

    def find_word_spans(self, tokens: Sequence[int]) -> list[slice]:
        """Return the token span of each word of a caption."""
        starts = [index for index, token in enumerate(tokens[:-1]) if self.starts_word(token)]
        return [slice(*bounds) for bounds in pairwise([*starts, len(tokens) - 1])]

    def _encode_texts(self, texts: list[str], literal: bool = True) -> list[list[int]]:
        """If `literal`, special-token strings in `texts` are encoded as ordinary text."""
        tokenizer = self._literal_tokenizer if literal else self.tokenizer
        return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def _read_chat_template(directory: Path) -> str:
    """The hub's checkpoints have the JSON file, and transformers now saves the Jinja file."""
    if (path := directory / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    return json.loads((directory / "chat_template.json").read_bytes())["chat_template"]
