"""With client keys and no admin key, the admin listener can be read but changes nothing."""

from tests.support.proxy import chat_body, pool_of

AUTH = {"keys": [{"name": "team", "key": "k"}]}
CHANGES = [
    ("POST", "/api/drain?endpoint=a"),
    ("POST", "/api/restore?endpoint=a"),
    ("POST", "/api/endpoints"),
    ("DELETE", "/api/endpoints?endpoint=a"),
]


async def test_every_change_is_refused_and_names_the_cure(with_admin, backend, llmproxy):
    running = await with_admin(await backend("a"), auth=AUTH)
    for method, path in CHANGES:
        reply = await running.admin.request(method, path, headers={"Authorization": "Bearer k"})
        error = (await reply.json())["error"]
        assert (reply.status, error["code"]) == (403, "admin_key_required")
        assert "admin.key" in error["message"]
    for command in ("drain", "restore"):
        code, output = await llmproxy(command, "a", "--admin", running.admin_url.removeprefix("http://"))
        assert (code, output) == (1, f"llmproxy: {error['message']}\n")
    assert await running.served_by(headers={"x-api-key": "k"}) == "a"
    assert (await running.admin.get("/api/endpoints")).status == 200
    assert (await running.admin.post("/api/explain", json=chat_body())).status == 200
    assert (await running.admin.post("/api/nothing")).status == 404


async def test_the_rule_follows_reloads(with_admin, backend):
    running = await with_admin(a := await backend("a"))

    async def status_after(auth, **admin):
        admin = {"listen": "127.0.0.1:0", **admin}
        await running.reload(pools={"default": pool_of(a)}, auth=auth, admin=admin)
        return (await running.admin.post(CHANGES[0][1], headers={"Authorization": "Bearer root"})).status

    assert await status_after({}) == 200
    assert await status_after(AUTH) == 403
    assert await status_after(AUTH, key="root") == 200
    assert await status_after(AUTH) == 403
    assert await status_after({}) == 403  # Removing the last key opens nothing.
