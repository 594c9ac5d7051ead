"""Captions as words: tokens, the vocabulary and the frequency split."""
