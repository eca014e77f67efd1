"""The one route that reads Kafka each time: the ledger's past is too large to keep."""

import asyncio
import math
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query

from slotbus.bus import Bus, BusSettings
from slotbus.gateway import schemas
from slotbus.gateway.read_api import Only
from slotbus.gateway.responses import ApiError, Json, Paging
from slotbus.ledger.history import HistoryQuery, read_history

_MOST_LISTED = 10_000
_DEADLINE_S = 120

Moment = Annotated[
    datetime | None, Query(description="Seconds since 1970, or ISO 8601; UTC if it names no zone")
]


def history_router(settings: BusSettings) -> APIRouter:
    router = APIRouter(tags=["Look"])
    one_at_a_time = asyncio.Lock()

    @router.get("/history", response_model=schemas.HistoryView)
    async def history(
        paging: Paging,
        since: Moment = None,
        until: Moment = None,
        tenant: Only = None,
        owner: Only = None,
        node: Only = None,
    ) -> Json:
        """Who held what and when, newest first, and GPU-hours by tenant."""
        window = (_seconds(since, -math.inf), _seconds(until, math.inf))
        if window[0] > window[1]:
            raise ApiError(400, "invalid", "since is later than until")
        query = HistoryQuery(*window, tenant, owner, node, _MOST_LISTED)
        try:
            async with asyncio.timeout(_DEADLINE_S), one_at_a_time, Bus(settings) as bus:
                found = await read_history(bus, query)
        except TimeoutError:
            detail = f"the ledger was not read in {_DEADLINE_S} s; give a later `since`"
            raise ApiError(504, "too_slow", detail) from None
        leases = found.pop("leases")[::-1]
        return Json(found | paging.page(leases, dict))

    return router


def _seconds(moment: datetime | None, default: float) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else default
