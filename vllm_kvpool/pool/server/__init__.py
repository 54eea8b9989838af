"""The pool server, which runs in a process of its own. Engines import none of it."""
