"""A collection as a training set: the clips that pass its filters, cut and captioned."""
