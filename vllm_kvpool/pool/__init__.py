"""The pool server, which makes every Mooncake call on a host, and the engines' link to it."""
