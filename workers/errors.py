"""The failures that a rank tells apart."""


class ModelError(Exception):
    """The checkpoint or the settings cannot be served. Trying again will not help."""


class AbortedError(Exception):
    """The controller ended the epoch while this rank was still working in it."""


class CollectiveError(Exception):
    """A peer died or did not arrive in time."""


class DigestMismatchError(Exception):
    """This rank's block tables are not the controller's."""


class DeviceError(Exception):
    """The device is in a state that only a new process can clear."""
