"""`openai/NAME` against a real `transformers serve`, with a tiny checkpoint."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from footage import CLIPS
from PIL import Image
from vlm.checkpoints import tiny_smolvlm

from capmill import Captioner
from capmill.video.plan import plan_windows
from capmill.video.views import FullFrameView, decode_views

CAPTIONS = ["A red square moves.", "The green ball goes left."]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Overfitted to describe the first clip and the second differently."""
    directory = tiny_smolvlm(tmp_path_factory.mktemp("served"))
    processor = transformers.AutoProcessor.from_pretrained(directory)
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(directory)
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory)
    optimizer, examples = torch.optim.Adam(model.parameters(), 0.01), []
    for path, caption in zip(CLIPS, CAPTIONS, strict=False):
        inputs = encode_clip(processor, path)
        answer = processor.tokenizer(f" {caption}<end_of_utterance>", return_tensors="pt").input_ids
        examples.append((inputs, answer))
    for inputs, answer in examples * 60:
        tokens = torch.cat([inputs.input_ids, answer], 1)
        labels = torch.cat([torch.full_like(inputs.input_ids, -100), answer], 1)
        optimizer.zero_grad()
        model(input_ids=tokens, pixel_values=inputs.pixel_values, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(directory)
    return directory


def encode_clip(processor, path):
    (plan,) = plan_windows(str(path), 1)
    frame = Image.fromarray(decode_views(plan, [FullFrameView()])[0][0][0, 0])
    content = [
        {"type": "text", "text": "These are frames of one video, in order."},
        {"type": "text", "text": "At 1.00 s:"},
        {"type": "image", "image": frame},
        {"type": "text", "text": "Describe"},
    ]
    messages = [{"role": "user", "content": content}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, add_generation_prompt=True, **options)


@pytest.fixture
def base_url(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    command = [program, "serve", checkpoint, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            wait_for_port(process, port)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def wait_for_port(process, port):
    for _ in range(3000):
        assert process.poll() is None, "transformers serve exited"
        with socket.socket() as connection:
            if connection.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail("transformers serve did not start")


def test_each_clip_gets_its_own_caption(checkpoint, base_url):
    captioner = Captioner.load(
        f"openai/{checkpoint}", base_url=base_url, frames=1, prompt="Describe"
    )
    rows = captioner.caption([*CLIPS[:2], *CLIPS[:2]])
    assert [(row.caption, row.error) for row in rows] == [(text, None) for text in CAPTIONS * 2]
    assert captioner.decoder.model.usage["prompt_tokens"] > 0
