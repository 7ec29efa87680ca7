import openai
import pytest


async def test_the_openai_sdk_streams_through_the_command(backend, serve):
    a = await backend()
    gateway = await serve("--backend", a.url)
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused") as client:
        messages = [{"role": "user", "content": "Hi"}]
        stream = await client.chat.completions.create(model="m", messages=messages, stream=True)
        assert [chunk.choices[0].delta.content async for chunk in stream] == ["Hello", "!"]
        assert [model.id async for model in client.models.list()] == ["m"]


async def test_a_session_stays_on_one_endpoint(backend, proxy):
    gateway = await proxy(await backend("a"), await backend("b"), await backend("c"))
    assert len({await gateway.served_by(str(turn), session="s") for turn in range(20)}) == 1
    assert await gateway.metric("llmproxy_session_requests_total", result="hit") == 19


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", " An OpenAI base_url ends in /v1."),
        ("/models", " An OpenAI base_url ends in /v1."),
        ("/v1/v1/messages", " An Anthropic base_url does not end in /v1."),
        ("/favicon.ico", ""),
    ],
)
async def test_a_wrong_base_url_is_named_as_such(backend, proxy, path, hint):
    gateway = await proxy(await backend())
    async with gateway.http.post(path) as reply:
        assert reply.status == 404
        assert (await reply.json())["error"]["message"] == f"There is no route {path!r}.{hint}"
