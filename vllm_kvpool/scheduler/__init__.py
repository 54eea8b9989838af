"""The scheduler side: how long a hit is, what to save, and which blocks that pins."""
