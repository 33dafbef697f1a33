"""What can go wrong, sorted by what the caller should do about it."""

import errno


class InputError(ValueError):
    """The input or an option is wrong. Running the same job again will not help."""


class TooLargeError(InputError):
    """The job cannot fit the memory, disk or time it was given."""


class DamagedStoreError(InputError):
    """A result or a checkpoint is incomplete or fails its checksum."""


class CompressedStoreError(InputError):
    """A path that was to be read as an array holds a compressed matrix, which only `distmmf.load` decodes."""


class TryAgainError(RuntimeError):
    """The surroundings failed (workers, disk, a lock, a changing input). The same job may succeed later."""


class NotAccurateEnoughError(InputError):
    """The result's error is above `max_error`, so it was not stored."""


class ChangedInputError(TryAgainError):
    """The input changed during the job, so its checkpoints may mix two versions."""


def is_disk_full(error: OSError) -> bool:
    """Whether a write failed for lack of space, or of quota."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
