"""Rate limiting for an API: the request rate, exponential backoff, Retry-After and the spending cap."""

import asyncio
import contextlib
import math
import random
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from sweeps.core import RunStoppedError

FIRST_BACK_OFF_S = 1.0
LONGEST_WAIT_S = 120.0


def back_off_s(failures: int) -> float:
    """The exponential backoff before a retry. Jitter keeps requests that failed together from retrying together."""
    return min(FIRST_BACK_OFF_S * 2.0 ** min(failures - 1, 32), LONGEST_WAIT_S) * random.uniform(0.5, 1)


def quota_back_off_s(failures: int) -> float:
    """The backoff after a 429 that names no wait. Quotas are by the minute, and six of these take 2 to 4 minutes."""
    return back_off_s(failures + 2)


def retry_delay_s(error: object) -> float:
    """The wait in the `retryDelay` of a Google error, such as `37s`, at most LONGEST_WAIT_S. It is 0 without one."""
    details = error.get("details") if isinstance(error, dict) else None
    if not isinstance(details, list):
        return 0.0
    for detail in details:
        match detail:
            case {"retryDelay": str(delay)} if re.fullmatch(r"\d+(\.\d+)?s", delay):
                return min(float(delay.removesuffix("s")), LONGEST_WAIT_S)
    return 0.0


def retry_after_s(headers: Mapping[str, str]) -> float:
    """The wait in the Retry-After headers, at most LONGEST_WAIT_S. It is 0 if they are missing or invalid."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            wait_s = float(headers[name]) * unit_s
            if wait_s >= 0:
                return min(wait_s, LONGEST_WAIT_S)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        wait_s = (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
        return min(max(wait_s, 0), LONGEST_WAIT_S)
    return 0.0


class RateLimiter:
    """Admits requests first come, first served, within a rate and a spending cap. Use it from one event loop only."""

    def __init__(self, requests_per_minute: float | None, max_cost: float | None, spent: float = 0.0) -> None:
        self._interval_s = 60 / requests_per_minute if requests_per_minute else 0.0
        self._max_cost = math.inf if max_cost is None else max_cost
        self._next_request_at = -math.inf
        self._spent = spent
        self._reserved: list[float] = []
        self._stop_reason = ""
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()
        self._stopped = asyncio.Event()

    async def acquire(self, worst_cost: float) -> None:
        """Wait for a turn and reserve `worst_cost` until `release`. Raises RunStoppedError once stopped."""
        async with self._queue:
            while not self._stopped.is_set():
                if self._spent + worst_cost > self._max_cost and not self._reserved:
                    self.stop(
                        f"up to {self._spent:.4g} of max_cost={self._max_cost:g} is spent, and the next request could "
                        f"cost {worst_cost:.4g}. Finished units are kept. To go on, run again (the count starts at 0), "
                        "or raise the engine's max_cost."
                    )
                elif self._spent + sum(self._reserved) + worst_cost > self._max_cost:
                    # Requests in flight usually cost less than was reserved for them.
                    self._changed.clear()
                    await self._changed.wait()
                elif time.monotonic() < self._next_request_at:
                    await self.sleep(self._next_request_at - time.monotonic())
                else:
                    self._reserved.append(worst_cost)
                    self.pause(self._interval_s)
                    return
        raise RunStoppedError(self._stop_reason)

    def release(self, worst_cost: float, cost: float) -> None:
        """Replace a reservation by the request's actual cost."""
        self._reserved.remove(worst_cost)
        self._spent += cost
        self._changed.set()

    def pause(self, wait_s: float) -> None:
        """Admit no request for the next `wait_s` seconds."""
        self._next_request_at = max(self._next_request_at, time.monotonic() + wait_s)

    def stop(self, reason: str) -> None:
        """Refuse all waiting and future requests. The first reason given is the one reported."""
        self._stop_reason = self._stop_reason or reason
        self._stopped.set()
        self._changed.set()

    async def sleep(self, wait_s: float) -> None:
        """Sleep for `wait_s` seconds, or until the rate limiter is stopped."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), wait_s)
