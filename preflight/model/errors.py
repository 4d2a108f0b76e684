"""The base class of the errors that Preflight shows to its users."""


class PreflightError(Exception):
    """Preflight could not do its job. The message is one line: the cause, then the fix."""
