"""Kills a server now and then, and tells the newcomer what became of its streams."""

import asyncio
from collections import Counter

from llmproxy.demo.fleet import SERVERS, Fleet
from llmproxy.telemetry.records import RecentRequests, RequestRecord

_FIRST_AFTER = 15.0
_DOWN_FOR = 10.0
_UP_FOR = 50.0
_POLL_INTERVAL = 0.2


async def cause_outages(fleet: Fleet, requests: RecentRequests, admin_address: str) -> None:
    """Runs until cancelled."""
    await asyncio.sleep(_FIRST_AFTER)
    while True:
        name, streams = await _busiest_server(requests)
        server = next(each for each in SERVERS if each.name == name)
        await fleet.kill(server)
        print(f"Killed {name} in the middle of {_count(streams)}.", flush=True)
        await asyncio.sleep(_DOWN_FOR)
        while any(record.duration is None for record in streams):
            await asyncio.sleep(_POLL_INTERVAL)
        await fleet.start(server)
        print(f"{name} is back. {_fate(streams, admin_address)}\n", flush=True)
        await asyncio.sleep(_UP_FOR)


async def _busiest_server(requests: RecentRequests) -> tuple[str, list[RequestRecord]]:
    """Waits until a server is streaming, and gives its name and its streams."""
    while True:
        streaming = {
            record: record.endpoint.name
            for record in requests.newest_first()
            if record.endpoint and record.first_token is not None and record.duration is None
        }
        if streaming:
            [(name, _)] = Counter(streaming.values()).most_common(1)
            return name, [record for record in streaming if streaming[record] == name]
        await asyncio.sleep(_POLL_INTERVAL)


def _fate(streams: list[RequestRecord], admin_address: str) -> str:
    resumed = [record for record in streams if record.resumes and not record.failed]
    summary = f"Other servers finished {_count(resumed)}, and {sum(r.failed for r in streams)} failed."
    return (
        f"{summary} See one:\nllmproxy explain {resumed[0].id} --admin {admin_address}"
        if resumed
        else summary
    )


def _count(streams: list[RequestRecord]) -> str:
    return "1 stream" if len(streams) == 1 else f"{len(streams)} streams"
