"""What the tests of keys, budgets and usage have in common."""

from llmproxy.tenants.ledger import COLUMNS
from tests.gateway.wire import replying
from tests.support.waiting import eventually


def key(name="team", **limits):
    return {"name": name, "key": f"secret-{name}", **limits}


def auth(**limits):
    """An `auth` section with the one key `team`."""
    return {"keys": [key(**limits)]}


def sent_by(name):
    return {"Authorization": f"Bearer secret-{name}"}


TEAM = sent_by("team")


def using(prompt, output, cached=0):
    """A script whose replies report this usage."""
    details = {"cached_tokens": cached}
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": details}
    return replying(
        200, {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "usage": usage}
    )


async def usage_rows(gateway):
    return (await (await gateway.admin.get("/api/usage", params={"since": "1h"})).json())["usage"]


async def metered(gateway, requests=1):
    """Waits until that many requests are counted, and gives the sum of each column."""

    async def totals():
        rows = await usage_rows(gateway)
        sums = {name: sum(row[name] for row in rows) for name in COLUMNS}
        return sums["requests"] >= requests and sums

    return await eventually(totals)


async def described(gateway):
    """Gives what the admin API says of the first key."""
    return (await (await gateway.admin.get("/api/keys")).json())["keys"][0]


async def until_left(gateway, tokens):
    """Waits for `tokens_per_day` to have that much left. A test's budget gains a token in over a minute."""

    async def reached():
        return (await described(gateway))["budgets"]["tokens_per_day"]["remaining"] in (tokens, tokens + 1)

    await eventually(reached, what=f"{tokens} tokens left")


async def until_running(gateway, requests, waiting=0):
    async def reached():
        key = await described(gateway)
        return (key["running"], key["waiting"]) == (requests, waiting)

    await eventually(reached, what=f"{requests} running")
