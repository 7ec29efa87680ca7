import pytest

from tests.support.proxy import pool_of
from tests.support.waiting import eventually

ROUTES = [
    ("GET", "/metrics"),
    ("GET", "/api/endpoints"),
    ("GET", "/api/decisions"),
    ("GET", "/api/decisions/x"),
    ("GET", "/dashboard/state"),
    ("POST", "/api/explain"),
    ("POST", "/api/drain?endpoint=a"),
    ("OPTIONS", "/api/drain?endpoint=a"),
]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def status(running, headers=None, path="/api/endpoints"):
    return (await running.admin.get(path, headers=headers)).status


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "127.0.0.1.other.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "["},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
async def test_another_site_can_neither_read_nor_drive_it(with_admin, backend, headers):
    running = await with_admin(await backend())
    for method, path in ROUTES:
        reply = await running.admin.request(method, path, headers=headers)
        assert reply.status == 403, path
        assert "Access-Control-Allow-Origin" not in reply.headers
    assert running.endpoint("a").state == "ready"


async def test_tunnels_links_and_its_own_page_are_let_in(with_admin, backend):
    running = await with_admin(await backend())
    for headers in ({"Host": "LocalHost:9"}, {"Host": "[::1]:9"}, {"Origin": running.admin_url}):
        assert await status(running, headers) == 200
    assert await status(running, {"Sec-Fetch-Site": "cross-site"}, "/") == 200


async def test_with_a_key_every_route_needs_it_under_any_host_name(with_admin, backend):
    auth = {"keys": [{"name": "team", "key": "client"}]}
    running = await with_admin(await backend(), admin={"key": "right"}, auth=auth)
    for method, path in [("GET", "/"), *ROUTES]:
        for headers in ({}, bearer("wrong"), bearer("client")):
            assert (await running.admin.request(method, path, headers=headers)).status == 401, path
    assert await status(running, {**bearer("right"), "Host": "proxy.internal"}) == 200


async def test_a_reload_changes_the_key_but_never_unlocks_a_socket_it_cannot_close(with_admin, backend):
    a = await backend()
    running, pools = await with_admin(a, admin={"key": "old"}), {"default": pool_of(a)}
    await running.reload(pools=pools, admin={"listen": "127.0.0.1:0", "key": "new"})
    assert [await status(running, bearer(key)) for key in ("old", "new")] == [401, 200]
    await running.reload(pools=pools)
    assert await status(running) == 401
    await eventually(lambda: "`admin.listen` takes effect only after a restart" in running.log)
    await running.reload(pools=pools, admin={"listen": "127.0.0.1:0"})
    assert await status(running) == 200
