"""Times a long conversation that the gateway keeps, against a back end that answers at once.

Usage: python -m benchmarks.conversation [--turns 200] [--tokens 100000] [--workers 1] [--store URL]
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import uuid
from pathlib import Path
from time import perf_counter

import aiohttp
from aiohttp import web

_TOKEN = "the "  # A token of English has about four bytes.


async def _start_backend(text: str) -> tuple[web.AppRunner, str]:
    async def respond(request: web.Request) -> web.Response:
        await request.read()
        name, part = uuid.uuid4().hex, {"type": "output_text", "text": text, "annotations": []}
        item = {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [part]}
        return web.json_response({"id": f"resp_{name}", "status": "completed", "output": [item]})

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "m"}]})

    app = web.Application(client_max_size=2**30)
    app.add_routes([web.post("/v1/responses", respond), web.get("/{page:.*}", models)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return runner, f"http://127.0.0.1:{runner.addresses[0][1]}"


async def _converse(url: str, turns: int, text: str, is_kept: bool) -> list[float]:
    """Gives each turn's milliseconds. Unless the gateway keeps the history, the client sends it."""
    history: list[object] = []
    previous, times = None, []
    async with aiohttp.ClientSession(url) as http:
        for turn in range(turns):
            history.append(asked := {"role": "user", "content": f"{turn} {text}"})
            fields = {"input": [asked], "previous_response_id": previous} if is_kept else {"input": history}
            body = json.dumps({"model": "m", "store": is_kept, **fields})
            began = perf_counter()
            async with http.post("/v1/responses", data=body, raise_for_status=True) as reply:
                response = await reply.json()
            times.append((perf_counter() - began) * 1000)
            history += response["output"]
            previous = response["id"]
    return times


async def _measure(options: argparse.Namespace, folder: Path) -> None:
    text = _TOKEN * (options.tokens // options.turns // 2)
    backend, address = await _start_backend(text)
    config = {
        "responses": {"store": True},
        "data_dir": str(folder / "data"),
        "log": {"access": False},
        "timeouts": {"grace": 0},
    }
    if options.store:
        config["state"] = {"url": options.store}
    (path := folder / "llmproxy.yaml").write_text(json.dumps(config))
    flags = ["--config", str(path), "--backend", address, "--port", "0", "--workers", str(options.workers)]
    proxy = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "llmproxy", "serve", *flags, stderr=asyncio.subprocess.PIPE
    )
    try:
        assert proxy.stderr is not None
        await proxy.stderr.readuntil(b"Listening on ")
        url = (await proxy.stderr.readline()).split()[0].decode()
        for name, is_kept in (("sent by the client", False), ("kept by the gateway", True)):
            times = await _converse(url, options.turns, text, is_kept)
            first, last = statistics.median(times[:10]), statistics.median(times[-10:])
            print(f"History {name}: {sum(times) / 1000:.2f} s, from {first:.1f} to {last:.1f} ms a turn")
    finally:
        if proxy.returncode is None:
            proxy.terminate()
        await proxy.wait()
        await backend.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--store", help="the URL of a Valkey server")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_measure(parser.parse_args(), Path(folder)))
        size = sum(each.stat().st_size for each in Path(folder).glob("data/*"))
        print(f"Data folder: {size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
