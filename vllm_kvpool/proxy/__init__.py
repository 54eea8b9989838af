"""`kvpool proxy`: an OpenAI-compatible front door to prefill and decode servers."""
