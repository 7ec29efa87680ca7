"""How the workers' metrics pages and logs become one."""

import asyncio
import io
import os
import re

from llmproxy.telemetry.log_relay import LogRelay
from llmproxy.telemetry.logs import Logs, mark_repeatable
from llmproxy.telemetry.totals import SUMMED_GAUGES, Totals
from tests.support.programs import free_port
from tests.support.waiting import eventually

KINDS = {
    "in_flight_requests": "gauge",
    "endpoint_waiting_requests": "gauge",
    "requests_total": "counter",
    "scrape_errors_total": "counter",
}


def page(**by_endpoint):
    """Takes each endpoint's values, in the order of KINDS."""
    lines = []
    for column, (name, kind) in enumerate(KINDS.items()):
        lines += [f"# HELP llmproxy_{name} Text.", f"# TYPE llmproxy_{name} {kind}"]
        for endpoint, values in by_endpoint.items():
            lines.append(f'llmproxy_{name}{{endpoint="{endpoint} \\"x\\"",pool="p"}} {float(values[column])}')
    return "\n".join([*lines, ""]).encode()


async def test_parts_are_summed_and_what_all_see_alike_counts_once():
    totals = Totals()
    assert await totals.add_up({"1": page(a=(1, 7, 10, 3)), "2": page(a=(2, 6, 5, 2))}) == page(
        a=(3, 7, 15, 3)
    )
    # The first is silent, and then dead and replaced.
    assert await totals.add_up({"1": None, "2": page(a=(2, 5, 6, 4))}) == page(a=(3, 5, 16, 4))
    assert await totals.add_up({"2": page(a=(2, 5, 6, 5)), "3": page(a=(0, 5, 1, 1))}) == page(
        a=(2, 5, 17, 5)
    )
    assert await totals.add_up({"3": page(a=(0, 5, 1, 2))}) == page(a=(0, 5, 17, 6))


async def test_an_endpoint_keeps_its_counts_until_it_has_left_every_worker():
    totals = Totals()
    await totals.add_up({"1": page(a=(1, 0, 10, 0)), "2": page(a=(0, 0, 5, 0))})
    assert await totals.add_up({"1": page(a=(1, 0, 10, 0)), "2": page()}) == page(a=(1, 0, 15, 0))
    assert await totals.add_up({"1": page(), "2": page()}) == page()


async def test_lines_stay_whole_and_only_other_workers_repeats_are_dropped():
    logs = Logs(output := io.StringIO())
    logs.start()
    relay = LogRelay(logs)
    (first_end, first), (second_end, second) = os.pipe(), os.pipe()
    for end in (first_end, second_end):
        relay.follow(open(end, "rb"))  # noqa: SIM115
    ready = f"{mark_repeatable('ready', 'it is ready')}\n".encode()
    for pipe, data in [
        (first, b"one "),
        (second, b"two\n" + ready * 2),
        (first, b"line\n" + ready * 3 + b"cut"),
    ]:
        os.write(pipe, data)
        await asyncio.sleep(0.01)
    os.close(first)
    os.close(second)
    await eventually(lambda: "one line" in output.getvalue())
    relay.close()
    logs.stop()
    assert sorted(output.getvalue().splitlines()) == [*["it is ready"] * 3, "one line", "two"]


FLEET_GAUGES = """
ready_endpoints endpoint_state endpoint_misconfigured endpoint_waiting_requests endpoint_kv_use_ratio
pool_phase sessions budget_limit budget_remaining config_rejected process_start_time_seconds
state_up state_peers
"""


async def test_every_gauge_is_known_to_be_summed_or_to_describe_the_fleet(backend, proxy):
    """A new gauge of a process's own would otherwise show one worker's part, and nobody would notice."""
    gateway = await proxy(await backend(), state={"url": f"redis://127.0.0.1:{free_port()}"})
    gauges = re.findall(r"# TYPE (\S+) gauge", await (await gateway.http.get("/metrics")).text())
    unsummed = {name.removeprefix("llmproxy_") for name in gauges if name.encode() not in SUMMED_GAUGES}
    assert unsummed == set(FLEET_GAUGES.split())
