"""The JSON form of answers, pages and errors. An error has the shape of the wire's."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request
from starlette.responses import JSONResponse

from slotbus.runtime.failures import Failures

T = TypeVar("T")
LARGEST_PAGE = 1000


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        # ASCII, because an error may quote text that UTF-8 cannot hold.
        return json.dumps(content, separators=(",", ":")).encode()


class ApiError(Exception):
    """Answered in the shape of the wire's `error`, with any `more` fields."""

    def __init__(self, status: int, reason: str, detail: str, **more: object) -> None:
        super().__init__(detail)
        self._status = status
        self._body = {"v": 1, "type": "error", "reason": reason, "detail": detail, **more}

    def response(self) -> Json:
        headers = {"www-authenticate": "Bearer"} if self._status == 401 else None
        return Json(self._body, self._status, headers)


@dataclass
class _Paging:
    http: Request
    offset: Annotated[int, Query(ge=0, description="Items to skip")] = 0
    limit: Annotated[int, Query(ge=0, le=LARGEST_PAGE, description="Items in the page")] = 100

    def page(self, found: Sequence[T], view: Callable[[T], object]) -> dict[str, Any]:
        """Only the items that are shown are turned into views. One that fails is left out."""
        end = self.offset + self.limit
        failures: Failures = self.http.app.state.monitor.pool.failures
        items = []
        for item in found[self.offset : end]:
            with failures.contained("listing an item", path=self.http.scope["path"]):
                items.append(view(item))
        return {
            "total": len(found),
            "next_offset": end if end < len(found) and self.limit else None,
            "items": items,
        }


Paging = Annotated[_Paging, Depends()]
