"""The frozen result, its files and its comparison with another. Nothing here imports torch."""
