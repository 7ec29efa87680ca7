"""Every status, at every place in a chain of models, is the request's fault or the target's."""

import gzip
import json

import pytest

from tests.gateway.wire import STAYS_EJECTED, error_of, replying
from tests.support.backend import DONE, answer
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

PRIVATE = "Top up org-secret"
OF_THE_REQUEST = [400, 413, 422]
OF_THE_TARGET = [307, 402, 404, 405, 408, 409, 429, 451, 500, 501, 503, 504, 529]
OF_A_KEY = [401, 403]


def in_a_body(status, message=PRIVATE):
    return replying(status, {"error": {"message": message}})


def in_a_stream(status):
    event = b"data: %b\n\n" % json.dumps({"error": {"message": PRIVATE, "code": status}}).encode()
    return lambda received: received.stream(event, DONE)


def in_a_page(status):
    return replying(status, PRIVATE, {"content-type": "text/html"})


def every_error(statuses):
    forms = (in_a_body, in_a_page, in_a_stream)
    return [(s, form(s)) for s in statuses for form in forms if s >= 400 or form is not in_a_stream]


@pytest.fixture
async def chain(backend, proxy):
    """Each name is a model, its pool and its one server. `theirs` is external."""

    async def start(*names, lengths=None, weighted=False, ejection=None):
        servers, pools = [], {}
        for name in names:
            server = await backend(name, models=[{"id": name, "max_model_len": (lengths or {}).get(name)}])
            external = {"external": True, "api_key": "their-key"} if name == "theirs" else {}
            pools[name] = pool_of(server, ejection=ejection or {"failures": 1000}, **external)
            servers.append(server)
        places = [{"name": name, "pool": name} for name in names]
        model = {"targets": places} if weighted else {"targets": places[:1], "fallbacks": places[1:]}
        return await proxy(pools=pools, models={"m": model}), *servers

    return start


async def answerer(gateway, text="Hi"):
    reply = await gateway.chat(text, stream=True)
    return reply.headers.get("X-LLMProxy-Endpoint")


async def test_the_first_model_is_left_only_for_its_own_faults(chain):
    gateway, main, _ = await chain("main", "spare")
    for status, main.script in every_error(OF_THE_REQUEST + OF_A_KEY + OF_THE_TARGET):
        assert await answerer(gateway) == ("spare" if status in OF_THE_TARGET else "main"), status


@pytest.mark.parametrize("middle", ["ours", "theirs"])
async def test_no_error_of_a_fallback_hides_the_next(chain, middle):
    gateway, main, failing, _ = await chain("main", middle, "spare")
    main.script = replying(503)
    for status, failing.script in every_error(OF_THE_REQUEST + OF_A_KEY + OF_THE_TARGET):
        assert await answerer(gateway) == "spare", status


@pytest.mark.parametrize("names", [("theirs",), ("main", "theirs")])
async def test_a_provider_is_quoted_only_about_the_request(chain, names):
    gateway, *ours, theirs = await chain(*names)
    for server in ours:
        server.script = replying(503)
    for status, theirs.script in every_error(OF_THE_REQUEST + OF_A_KEY + OF_THE_TARGET):
        reply = await gateway.chat(stream=True)
        assert (PRIVATE in await reply.text()) == (status in OF_THE_REQUEST), status
        assert status in OF_THE_REQUEST or reply.status >= 429 or (status in (404, 405) and not ours)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low to use the API."}),
        (400, {"code": 400, "message": "API key not valid. Please pass a valid API key."}),
        (429, {"type": "insufficient_quota", "message": "You exceeded your current quota."}),
    ],
)
async def test_an_empty_account_under_another_status_is_told_only_to_the_operator(chain, status, error):
    gateway, theirs = await chain("theirs")
    body = gzip.compress(json.dumps({"error": error}).encode())
    theirs.script = replying(status, body, {"content-encoding": "gzip"})
    assert await error_of(await gateway.chat()) == (502, "upstream_error")
    await eventually(lambda: "and its account" in gateway.log)
    theirs.script = in_a_body(400, "Invalid schema for the function 'account'.")
    assert (await gateway.chat()).status == 400


@pytest.mark.parametrize("status", [401, 402, 403, 404])
async def test_the_last_fallback_does_not_blame_the_clients_key_or_model(chain, status):
    gateway, main, spare = await chain("main", "spare")
    main.script, spare.script = replying(503), in_a_body(status)
    assert (await gateway.chat()).status == 502


@pytest.mark.parametrize("status", [402, 404, 429])
async def test_a_weighted_target_that_turns_requests_away_is_stood_in_for(chain, status):
    gateway, _, canary = await chain("stable", "canary", weighted=True)
    canary.script = replying(status)
    assert {await gateway.served_by(f"Question {number}") for number in range(20)} == {"stable"}
    assert canary.requests


async def test_a_weighted_target_that_dies_is_stood_in_for(chain):
    gateway, _, canary = await chain("stable", "canary", weighted=True)

    async def die(received):
        canary.health = 503
        await received.reply({"error": {"message": "The server had an error.", "code": 500}}, 500)

    canary.script = die
    assert {await gateway.served_by(f"Question {number}") for number in range(20)} == {"stable"}
    assert canary.requests


@pytest.mark.parametrize("is_main_down", [False, True])
async def test_a_long_prompt_reaches_the_model_that_it_fits(chain, is_main_down):
    lengths = {"main": 4096, "short": 2048, "long": 32768}
    gateway, main, short, _ = await chain(*lengths, lengths=lengths)
    main.script, short.script = replying(503 if is_main_down else 400), replying(400)
    assert await gateway.served_by("word " * 9000) == "long"


async def test_only_an_error_of_length_leaves_the_first_model_for_a_longer_one(chain):
    gateway, main, _, _ = await chain("main", "theirs", "long", lengths={"main": 2048, "long": 32768})
    main.script = in_a_body(400, "temperature must be at least 0")
    assert (await gateway.chat()).status == 400
    main.script = in_a_body(400, "This model's maximum context length is 2048 tokens.")
    assert await gateway.served_by() == "long"


@pytest.mark.parametrize("status", [401, 402, 404, 429, 503])
@pytest.mark.parametrize("names", [("theirs", "spare"), ("main", "theirs", "spare")])
async def test_a_target_that_turns_all_away_is_not_asked_by_each_request(chain, names, status):
    gateway, *first, theirs, _ = await chain(*names, ejection=STAYS_EJECTED)
    for server in first:
        server.script = replying(503)
    theirs.script = replying(status)
    assert {await gateway.served_by() for _ in range(20)} == {"spare"}
    assert len(theirs.requests) <= (9 if status == 503 else 3)  # A 503 is retried.


async def test_a_target_is_asked_again_after_its_rest(chain):
    gateway, theirs, _ = await chain("theirs", "spare", ejection={"backoff": "100ms", "failures": 1})
    theirs.script = replying(402)
    assert await gateway.served_by() == "spare"
    theirs.script = answer

    async def is_back():
        return await gateway.served_by() == "theirs"

    await eventually(is_back)
