"""The rings in shared memory, and the bus on top of them."""

import asyncio
import os
import random
import subprocess
import sys

import pytest

from llmproxy.state import local_bus, ring, tables
from llmproxy.state.bus import Topic
from llmproxy.state.local_bus import LocalBus, Wiring
from llmproxy.state.machine import Machine
from llmproxy.state.ring import Ring, create_ring
from tests.support.waiting import eventually

NEWS = Topic("news", is_batched=True)
WRITER = """
import sys
from llmproxy.state.ring import Ring, RingBusy
ring, number = Ring(int(sys.argv[1])), 0
while number < 2000:
    try:
        ring.append(b"%b %d" % (sys.argv[2].encode(), number))
        number += 1
    except RingBusy:
        pass
"""
HOLDER = "import fcntl, sys; fcntl.lockf(int(sys.argv[1]), fcntl.LOCK_EX); print(flush=True); input()"


@pytest.fixture
async def buses(monkeypatch):
    monkeypatch.setattr(local_bus, "_CAPACITIES", (8192,) * 3)
    wiring = Wiring.create(2)
    both = [LocalBus(wiring, slot, f"machine-{slot}") for slot in range(2)]
    yield *both, wiring
    for bus in both:
        await bus.close()
    for descriptor in wiring.descriptors:
        os.close(descriptor)


def test_a_reader_gets_every_record_in_order_or_is_told_of_the_gap():
    rng = random.Random(1)
    shared = Ring(descriptor := create_ring(1000))
    written, position, next_number, gaps = [], 0, 0, 0
    for _ in range(5000):
        if rng.random() < 0.6:
            written.append(b"%d " % len(written) + rng.randbytes(rng.randrange(300)))
            shared.append(written[-1])
            continue
        records, position, has_gap = shared.read(position, rng.randrange(1, 600))
        if has_gap:
            gaps += 1
            assert int(records[0].split()[0]) > next_number
            next_number = int(records[0].split()[0])
        assert records == written[next_number : next_number + len(records)]
        assert records or next_number == len(written)
        next_number += len(records)
    assert 0 < gaps < 1000
    os.close(descriptor)


def test_writers_in_several_processes_lose_nothing():
    descriptor = create_ring(2**20)
    command = [sys.executable, "-c", WRITER, str(descriptor)]
    writers = [subprocess.Popen([*command, name], pass_fds=[descriptor]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    records = Ring(descriptor).read(0, 2**20).records
    for name in (b"a", b"b"):
        assert [each for each in records if each.startswith(name)] == [
            b"%b %d" % (name, n) for n in range(2000)
        ]
    os.close(descriptor)


async def test_a_follower_gets_the_history_and_then_all_news_as_soon_as_it_asks(buses):
    sender, follower, _ = buses
    heard = []
    sender.send(NEWS, b"old\n")
    sender.send(Topic("other", is_batched=True), b"unwanted")
    await follower.follow([NEWS], heard.append).caught_up.wait()
    sender.send(NEWS, b"new")
    follower.send(NEWS, b"own")
    follower.catch_up()
    assert [message[1:] for message in heard] == [
        ("machine-0", b"old\n", True),
        ("machine-0", b"new", False),
        ("machine-1", b"own", False),
    ]


async def test_a_follower_that_fell_behind_is_told_and_goes_on(buses):
    sender, follower, _ = buses
    heard, gaps = [], []
    await follower.follow([NEWS], heard.append, lambda: gaps.append(len(heard))).caught_up.wait()
    for number in range(1000):
        sender.send(NEWS, b"%d" % number)
    await eventually(lambda: heard and heard[-1].data == b"999")
    assert gaps == [0]


async def test_a_stuck_holder_of_the_lock_delays_messages_and_its_death_frees_them(buses, monkeypatch):
    monkeypatch.setattr(ring, "_MAX_WAIT", 0.01)
    sender, follower, wiring = buses
    heard = []
    await follower.follow([NEWS], heard.append).caught_up.wait()
    command = [sys.executable, "-c", HOLDER, str(wiring.rings[1])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=wiring.rings, **pipes) as holder:
        holder.stdout.readline()
        sender.send(NEWS, b"1")
        sender.send(NEWS, b"2")
        follower.catch_up()
        assert heard == []
        holder.kill()
    await eventually(lambda: [message.data for message in heard] == [b"1", b"2"])


async def test_a_new_worker_asks_until_it_has_every_row_of_the_supervisors_tables(monkeypatch):
    monkeypatch.setattr(tables, "_COPY_TIMEOUT", 0.05)
    wiring = Wiring.create(2)
    supervisor, worker = (Machine(LocalBus(wiring, slot, f"machine-{slot}")) for slot in range(2))
    rows = {f"key {number}": "x" * 4000 for number in range(1200)}  # No one answer holds these.
    for key, value in rows.items():
        await supervisor.tables["large"].set(key, value)
    starting = asyncio.create_task(worker.start())
    await asyncio.sleep(0.2)
    assert not starting.done()
    await supervisor.start()
    await starting
    assert worker.tables["large"].values == rows
    for machine in (worker, supervisor):
        await machine.close()
        await machine.bus.close()
    for descriptor in wiring.descriptors:
        os.close(descriptor)
