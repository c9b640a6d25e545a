"""What the callback needs to know about a Trainer, its loggers and its other callbacks."""
