"""Captions of videos that have none: their clips, their journal, and the files that hold them."""
