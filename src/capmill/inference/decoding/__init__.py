"""From a model folder to the captions that it chooses. Everything here works on text."""
