"""Two real servers under multi-turn traffic, with a small pool that keeps failing."""
