"""What can go wrong, by who can mend it."""


class SetupError(ValueError):
    """A setting or the installation is wrong, and only the user can mend it."""


class PoolError(RuntimeError):
    """The pool cannot serve just now. It costs a recompute, never a request."""


class ServerGoneError(PoolError):
    """No server is there at all, as opposed to one that is slow."""
