"""The errors that name a cause the user can fix. The command prints them without a traceback."""


class HalluGuardError(ValueError):
    """A setting, input or model that cannot be used as given."""


class ArtifactError(HalluGuardError):
    """A calibration that cannot be found, read, written or used with this model."""
