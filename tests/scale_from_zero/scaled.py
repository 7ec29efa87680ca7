"""A back end that a webhook starts and stops, for the tests of scale-from-zero."""

import asyncio

from tests.support.backend import answer
from tests.support.proxy import pool_of
from tests.support.waiting import eventually


class Machine:
    """`moves` may be shared by several, to see their order. Clearing an event makes that hook wait."""

    def __init__(self, server, moves):
        self.server, self.name, self.moves = server, server.name, moves
        self.status = {"up": 200, "down": 200}
        self.go = {"up": asyncio.Event(), "down": asyncio.Event()}
        self.running, self.obeys = True, True
        for event in self.go.values():
            event.set()

    async def switch(self, running):
        if running != self.running:
            self.running = running
            await (self.server.start() if running else self.server.stop())

    async def hook(self, received):
        action = received.json["action"]
        self.moves.append(f"{self.name} {action}")
        await self.go[action].wait()
        if self.status[action] == 200 and self.obeys:
            await self.switch(action == "up")
        await received.reply(status=self.status[action])

    def pool(self, keys=None, **plugin):
        activator = {"type": "webhook", "up": self.hook_url, "down": self.hook_url}
        plugin = {"type": "scale-from-zero", "activator": activator, **plugin}
        return pool_of(self.server, pre_schedule=plugin, **(keys or {}))

    def config(self, keys=None, **plugin):
        return {"pools": {"default": self.pool(keys, **plugin)}, "models": {"m": {}}}


async def machine(backend, name="a", running=False, moves=None, **options):
    made = Machine(await backend(name, **options), [] if moves is None else moves)
    made.hook_url = (await backend(f"{name}-hook", script=made.hook)).url + "/hook"
    await made.switch(running)
    return made


class Slow:
    """A script whose replies wait for `finish`."""

    def __init__(self):
        self.finish = asyncio.Event()

    async def __call__(self, received):
        await self.finish.wait()
        await answer(received)


async def until_phase(client, phase, pool="default"):
    running = client.proxy.runners[pool].pool
    await eventually(lambda: running.phase == phase, what=f"{pool} is {phase}")


async def polls_pass(server, count=12):
    """Lets time pass by the proxy's own clock, where a test expects that nothing happens."""
    before = len(server.polls)
    await eventually(lambda: len(server.polls) >= before + count)


async def refusal(reply):
    assert reply.status == 503
    assert int(reply.headers["Retry-After"]) >= 1
    return (await reply.json())["error"]


def ask(client, **options):
    return asyncio.create_task(client.chat(**options))
