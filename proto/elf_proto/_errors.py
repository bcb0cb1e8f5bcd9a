"""Every error that elf raises. Users import them from `elf`."""


class ElfError(Exception):
    """The base of all of elf's errors."""


class UsageError(ElfError):
    """An argument, a setting or the order of calls is wrong."""


class ControllerError(ElfError):
    """The controller cannot start, cannot be reached, or turned a request down."""


class Refused(ElfError):
    """This worker cannot be a member of the job. The job itself is undisturbed."""


class CollectiveError(ElfError):
    """A collective failed. The batch is lost, and the worker carries on with the next one."""


class Evicted(ElfError):
    """The job went on without this worker, which cannot know whether its last batch was committed."""


class JobFailed(ElfError):
    """The job has stopped before its end."""


class CheckpointError(ElfError):
    """A checkpoint cannot be read or written."""


class DataError(ElfError):
    """A stream cannot be read, or has given other samples than before."""
