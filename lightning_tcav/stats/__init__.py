"""The mathematics. Tensors in, tensors out; no Lightning and no files."""
