"""The error that Tune raises by itself."""


class TuneError(Exception):
    """An experiment or a trial cannot go on."""
