"""Examples: concepts, the pool and validation batches."""
