"""Keys, what they may do, what never reaches a back end, TLS and CORS."""

import ssl
import time

import pytest
import trustme

from llmproxy.app.certificate import load_certificate
from tests.gateway.wire import Held, error_of, exchange, replying, request
from tests.support.backend import vllm_metrics
from tests.support.waiting import eventually

ONE, TWO = {"Authorization": "Bearer secret-one"}, {"x-api-key": "secret-two"}


def keys(**limits):
    return {"keys": [{"name": "one", "key": "secret-one", **limits}, {"name": "two", "key": "secret-two"}]}


async def test_a_key_is_taken_from_either_header_and_goes_no_further(backend, proxy):
    a = await backend()
    gateway = await proxy(a, auth=keys())
    for headers, status in [
        (ONE, 200),
        (TWO, 200),
        ({"Authorization": "bearer  secret-one"}, 200),
        ({"Authorization": "Bearer unused", **TWO}, 200),
        ({}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "Bearer secret-on"}, 401),
        ({"Authorization": "Basic secret-one"}, 401),
        ({"x-api-key": "é"}, 401),
    ]:
        assert (await gateway.chat(headers=headers)).status == status, headers
        assert (await gateway.http.get("/v1/models", headers=headers)).status == status, headers
    assert len(a.requests) == 4
    assert "secret" not in str([seen.headers for seen in a.requests])
    for probe in ("/health", "/livez", "/metrics"):
        assert (await gateway.http.get(probe)).status == 200


async def test_without_keys_the_clients_own_is_forwarded(backend, proxy):
    gateway = await proxy(await backend(api_key="secret-one"))
    assert [(await gateway.chat(headers=headers)).status for headers in (ONE, {})] == [200, 401]


@pytest.mark.parametrize("key", ["secret-pool", "secret-wrong"])
async def test_a_pools_key_is_used_everywhere_and_shown_nowhere(backend, proxy, key):
    a = await backend(api_key="secret-pool")
    gateway = await proxy(a, pool={"api_key": key}, auth=keys(), log={"level": "debug"})
    replies = [await gateway.chat(headers=headers) for headers in (ONE, {"x-api-key": "secret-bad"})]
    assert replies[0].status == (200 if key == "secret-pool" else 401)
    assert {poll.target for poll in a.polls} >= {"/health", "/metrics", "/v1/models"}
    assert {tuple(seen.headers.getall("Authorization")) for seen in a.polls + a.requests} == {
        (f"Bearer {key}",)
    }
    malformed = await exchange(gateway, request(None, "Authorization : Bearer secret-one"))
    await eventually(lambda: "invalid_api_key" in gateway.log)
    assert ("authentication failed" in gateway.log) == (key == "secret-wrong")
    assert "secret" not in f"{gateway.log}{await gateway.samples()}{await replies[1].text()}{malformed}"


async def test_a_key_may_be_limited_to_some_models(backend, proxy):
    gateway = await proxy(await backend(models=["m", "private"]), auth=keys(models=["m"]))
    assert await gateway.served_by(headers=ONE)
    for model in ("private", "missing", None):
        assert await error_of(await gateway.chat(model=model, headers=ONE)) == (403, "model_not_allowed")
    assert "private" not in await (await gateway.http.get("/v1/models", headers=ONE)).text()
    assert (await gateway.http.get("/v1/models/private", headers=ONE)).status == 404


async def test_a_key_may_have_a_criticality_ceiling(backend, proxy):
    a = await backend(metrics=vllm_metrics(waiting=9))
    gateway = await proxy(
        a, auth=keys(max_criticality="sheddable"), models={"m": {"criticality": "critical"}}
    )
    assert [(await gateway.chat(headers=key)).status for key in (ONE, TWO)] == [429, 200]


@pytest.mark.parametrize(
    ("key", "asked", "header", "member"), [(ONE, -5, None, 0), (ONE, 5, "5", 5), (TWO, -5, "-5", -5)]
)
async def test_a_key_with_a_ceiling_cannot_jump_the_engines_queue(backend, proxy, key, asked, header, member):
    a = await backend()
    gateway = await proxy(a, auth=keys(max_criticality="standard"))
    await gateway.chat(headers={**key, "X-Vllm-Priority": str(asked)}, priority=asked)
    (received,) = a.requests
    assert (received.headers.get("x-vllm-priority"), received.json["priority"]) == (header, member)


async def test_a_key_may_be_limited_in_concurrent_requests(backend, proxy):
    gateway = await proxy(await backend(script=Held()), auth=keys(max_concurrent=1))
    replies = [await gateway.open_chat(stream=True, headers=key) for key in (ONE, ONE, ONE, TWO)]
    assert [reply.status for reply in replies] == [200, 429, 429, 200]
    replies[0].close()
    await gateway.until_metric("llmproxy_in_flight_requests", 1)
    assert (await gateway.open_chat(stream=True, headers=ONE)).status == 200


async def test_sessions_and_responses_of_one_key_are_not_anothers(backend, proxy):
    a = await backend(script=replying(200, {"id": "resp_1"}))
    gateway = await proxy(a, auth=keys())
    for key in (ONE, TWO):
        await gateway.chat(session="s", headers=key)
    assert await gateway.metric("llmproxy_session_requests_total", result="hit") == 0
    await gateway.http.post("/v1/responses", json={"model": "m", "input": "Hi"}, headers=ONE)
    follow_up = {"model": "m", "input": "Hi", "previous_response_id": "resp_1"}
    for key, status in [(TWO, 404), (ONE, 200)]:
        assert (await gateway.http.get("/v1/responses/resp_1", headers=key)).status == status
        assert (await gateway.http.post("/v1/responses/resp_1/cancel", headers=key)).status == status
        assert (await gateway.http.post("/v1/responses", json=follow_up, headers=key)).status == status


async def test_no_path_reaches_a_control_route(backend, proxy):
    a = await backend()
    gateway = await proxy(a)
    for target in (
        "/sleep /collective_rpc /v1/load_lora_adapter //sleep /v1/../sleep /v1/completions/../../sleep "
        "/v1/audio/../../sleep /v1/audio/%2e%2e/%2e%2e/sleep /v1/audio/..%2f..%2fsleep /v1/audio/x/..;/sleep "
        "/v1/audio/x\\..\\..\\sleep /v1/responses/../cancel /v1/responses/x%2f..%2f..%2fsleep/cancel "
        f"/sleep?/v1/completions /sleep#/v1/completions /v1/models/../../sleep {gateway.url}/sleep"
    ).split():
        for method in ("GET", "POST"):
            reply = await exchange(gateway, request(target=target, method=method))
            assert reply.status in (400, 404, 405), target
    assert not a.requests


async def test_client_text_stays_text(backend, proxy):
    gateway = await proxy(await backend(models=404))
    reply = await exchange(gateway, request({"model": "m\r\nforged\x1b[2J"}, "X-Request-Id: a b\u2028forged"))
    await eventually(lambda: reply.headers["X-Request-Id"] in gateway.log)
    assert "forged" not in f"{reply.headers}{gateway.log}{await gateway.samples()}"


@pytest.mark.parametrize("origins", [[], ["https://app.example"]])
async def test_cors_is_for_the_configured_origins_only(backend, proxy, origins):
    a = await backend(script=replying(200, headers={"access-control-allow-origin": "*"}))
    gateway = await proxy(a, auth=keys(), **({"cors": {"origins": origins}} if origins else {}))
    for origin in ("https://app.example", "https://other.example"):
        asking = request(
            b"", f"Origin: {origin}", "Access-Control-Request-Headers: x-api-key", method="OPTIONS"
        )
        replies = [await exchange(gateway, asking)]
        replies += [await gateway.chat(headers={"Origin": origin, **key}) for key in (ONE, {})]
        assert [reply.status for reply in replies] == [204, 200, 401]
        for reply in replies:
            assert reply.headers.getall("Access-Control-Allow-Origin", []) == [origin] * (origin in origins)


async def test_tls_on_the_listener_and_a_renewed_certificate(backend, proxy, tmp_path, monkeypatch):
    def load_slowly(tls):
        time.sleep(0.2)
        return load_certificate(tls)

    monkeypatch.setattr("llmproxy.app.workers.worker.load_certificate", load_slowly)
    a, pem, gateway = await backend(), tmp_path / "server.pem", None
    config = {"tls": {"cert": str(pem), "key": str(pem)}}
    for _ in range(2):
        authority, trusting = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(trusting)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        gateway = gateway or await proxy(a, **config)
        await gateway.reload(
            pools={"default": {"discovery": [{"type": "static", "endpoints": [a.url]}]}}, **config
        )
        reply = await exchange(gateway, request({"model": "m", "stream": True}), ssl=trusting)
        assert reply.body.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(
    ("name", "trusted", "status"),
    [("127.0.0.1", True, 200), ("127.0.0.1", False, 503), ("x.example", True, 503)],
)
async def test_a_back_ends_certificate_is_checked(backend, proxy, tmp_path, name, trusted, status):
    authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(serving)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    gateway = await proxy(await backend(tls=serving), pool={"ca": "ca.pem"} if trusted else {})
    assert (await gateway.chat(stream=True)).status == status
    if status != 200:
        await eventually(lambda: "certificate verify failed" in gateway.log)
