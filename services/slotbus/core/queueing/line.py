"""The requests that wait."""

from collections import Counter
from collections.abc import Iterator

from slotbus.core.leases import Waiting


class WaitingLine:
    def __init__(self) -> None:
        self._by_id: dict[str, Waiting] = {}
        self._per_tenant: Counter[str | None] = Counter()

    def add(self, waiting: Waiting) -> None:
        self._by_id[waiting.id] = waiting
        self._per_tenant[waiting.terms.tenant] += 1

    def remove(self, request_id: str) -> None:
        """Does nothing if it is not waiting."""
        if (waiting := self._by_id.pop(request_id, None)) is not None:
            self._per_tenant[waiting.terms.tenant] -= 1
            if not self._per_tenant[waiting.terms.tenant]:
                del self._per_tenant[waiting.terms.tenant]

    def get(self, request_id: str) -> Waiting | None:
        return self._by_id.get(request_id)

    def count(self, tenant: str | None) -> int:
        return self._per_tenant[tenant]

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Waiting]:
        """In order of arrival."""
        return iter(self._by_id.values())
