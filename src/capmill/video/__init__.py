"""Decoding frames and audio from video files. No module here imports torch."""
