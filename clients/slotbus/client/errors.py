"""What a caller can catch. Kafka's own failures are `slotbus.bus.BusError`."""

from slotbus.messages import Ended, Error, Rejected
from slotbus.runtime.errors import SlotbusError


class NotGrantedError(SlotbusError):
    """The request was valid, and was rejected or withdrawn, or its id's lease is over."""

    def __init__(self, answer: Rejected | Ended) -> None:
        super().__init__(answer)
        self.answer = answer
        self.reason = answer.reason

    def __str__(self) -> str:
        return f"{self.answer.request_id} was not granted {_why(self.answer)}"


class InvalidError(SlotbusError, ValueError):
    """A message was refused and had no effect. `answer` is None if it was never sent."""

    def __init__(self, detail: str, answer: Error | None = None) -> None:
        super().__init__(detail)
        self.answer = answer
        self.reason = answer.reason if answer else "invalid"


class LeaseLostError(SlotbusError):
    """The lease has ended, and its devices may be someone else's."""

    def __init__(self, answer: Ended | Rejected | Error) -> None:
        super().__init__(answer)
        self.answer = answer
        self.reason = answer.reason

    def __str__(self) -> str:
        return f"lease {self.answer.request_id} is over {_why(self.answer)}"


class CudaInitialisedError(SlotbusError, RuntimeError):
    """`local=True` came too late: this process has chosen its cards for good."""


class NoAnswerError(SlotbusError, TimeoutError):
    """No allocator answered in time. The message may still take effect."""


def _why(answer: Ended | Rejected | Error) -> str:
    return f"({answer.reason}): {answer.detail}" if answer.detail else f"({answer.reason})"
