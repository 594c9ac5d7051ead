"""SmolVLM2 in Optimum with OpenVINO and 8-bit weights. It runs in an environment of its own.

    python openvino_worker.py CHECKPOINT PROMPT

Each input line is the path of a .npy file of frames, and each output line is its caption.
"""

import json
import os
import sys

import numpy as np
from optimum.intel import OVModelForVisualCausalLM
from PIL import Image
from transformers import AutoProcessor


def main(checkpoint: str, prompt: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # NNCF logs to standard output
    model = OVModelForVisualCausalLM.from_pretrained(checkpoint, export=True, load_in_8bit=True)
    processor = AutoProcessor.from_pretrained(checkpoint)
    for line in sys.stdin:
        images = list(map(Image.fromarray, np.load(line.strip())))
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=images, return_tensors="pt")
        [tokens] = model.generate(**inputs, max_new_tokens=256, use_cache=True)
        reply = processor.decode(tokens[inputs.input_ids.shape[1] :], skip_special_tokens=True)
        print(json.dumps(reply.strip()), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
