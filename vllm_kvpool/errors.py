"""The two ways things go wrong."""


class SetupError(ValueError):
    """A setting or the installation is wrong, and only the user can mend it."""


class PoolError(RuntimeError):
    """The pool cannot serve just now. It costs a recompute, never a request."""
