"""Every exception that qgen raises on purpose."""


class QgenError(Exception):
    """The base of all qgen errors."""


class ArgumentError(QgenError, ValueError):
    """An argument has a bad shape, name or value."""


class ArgumentTypeError(QgenError, TypeError):
    """An argument has a bad type or dtype."""


class CacheFullError(QgenError, MemoryError):
    """A KVCache has no room: under `max_bytes`, on its device, or in what was reserved for a prepared step."""


class FileError(QgenError, OSError):
    """A file cannot be read or written."""


class TraceError(QgenError, TypeError):
    """A user's function does something that cannot become kernel code."""


class UnsupportedModelError(QgenError, ValueError):
    """A model, or what is asked of it, cannot be served exactly."""


class BackendUnavailableError(QgenError, RuntimeError):
    """A compiler, library or device is missing. The message says how to get it."""


class CompileError(QgenError, RuntimeError):
    """The compiler failed or timed out."""


class SimulationError(QgenError, RuntimeError):
    """The simulator caught a kernel, or its launch, doing something illegal."""


class TrialError(QgenError, RuntimeError):
    """The process in which the tuner tried a schedule hung or crashed."""
