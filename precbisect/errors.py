"""The exceptions that precbisect raises. Each message names the subject, the fact and the fix."""


class PrecbisectError(Exception):
    """The base of every error raised on purpose. The command line exits with status 2."""


class ModelError(PrecbisectError):
    """The model cannot be read, or is of a kind that cannot be searched."""


class SampleError(PrecbisectError):
    """The samples or shapes cannot be read, or do not fit the model."""


class TargetError(PrecbisectError):
    """The accuracy target is malformed, or does not fit the model's outputs."""


class PlanError(PrecbisectError):
    """The plan cannot be read, or does not fit the model."""


class OptionError(PrecbisectError):
    """An option has a value that cannot be used."""


class OutputError(PrecbisectError):
    """A result cannot be written."""


class BackendError(PrecbisectError):
    """A runtime is missing, or does not work on this machine."""


class BuildError(BackendError):
    """One build or run failed, crashed or hung. It says nothing about accuracy."""
