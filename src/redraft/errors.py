from collections.abc import Iterator
from contextlib import contextmanager


class RedraftError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


class EngineLost(RedraftError):
    """A process that held part of the model has ended, so no request can be answered any more."""


class KVLost(RuntimeError):
    """A step failed, and took the KV pool's contents with it. The model is ready to run again."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RedraftError(message)


def one_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports that only an optional part of Redraft needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RedraftError(f"this needs {error.name}; install the extra: pip install '.[{extra}]'") from None
