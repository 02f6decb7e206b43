"""The errors of saving and loading."""


class CheckpointError(ValueError):
    """A saved model or checkpoint cannot be used.

    Examples
    --------
    >>> from fitvision.checkpoint import CheckpointError
    >>> issubclass(CheckpointError, ValueError)
    True
    """


class DamagedError(CheckpointError):
    """A file is missing, cut short or changed since it was saved."""
