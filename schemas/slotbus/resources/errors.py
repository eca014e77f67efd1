"""The error that resource amounts raise, and how it quotes a bad value."""


class ResourceError(ValueError):
    """An amount, a size or an operation on profiles is not valid."""


def shown(value: object) -> str:
    """`value` as an error message quotes it, short whatever was sent."""
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
