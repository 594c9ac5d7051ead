"""Pretrained vision-language models, as they are or fine-tuned."""
