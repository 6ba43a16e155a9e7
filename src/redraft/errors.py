class RedraftError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RedraftError(message)
