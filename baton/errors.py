"""Errors whose message is meant for the user as it stands."""


class SetupError(Exception):
    """A model, setting or machine that Baton can't serve with. The message is one line."""
