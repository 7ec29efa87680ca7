"""The steps of `llmproxy batch`: submit a job or find it again, wait for it, and fetch its results."""

import hashlib
import json
import sys
import time
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import httpx

from llmproxy.config.tls import client_context
from llmproxy.errors import CommandError
from llmproxy.telemetry.printable import printable

_ENDED = ("completed", "failed", "expired", "cancelled")
_POLL_INTERVAL = 1.0
_LOG_INTERVAL = 30.0
_BAR = 30


def run_job(source: Path, output: Path, url: str, key: str, as_json: bool) -> int:
    """Gives 0 if every request succeeded."""
    if output.resolve() == source.resolve():
        raise CommandError("the results would replace the input; choose another -o")
    note = output.with_name(output.name + ".job")  # It names the job until its results are written.
    try:
        with httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
            headers={"Authorization": f"Bearer {key.strip()}"} if key else {},
            timeout=120,
            trust_env=False,
            verify=client_context(),
        ) as http:
            batch = _wait(http, _find_or_submit(http, source, note))
            if has_results := bool(batch["output_file_id"] or batch["error_file_id"]):
                _write_results(http, batch, source, output)
            note.unlink()
            with suppress(httpx.TransportError):  # They also expire by themselves.
                for kind in ("input", "output", "error"):
                    if name := batch[f"{kind}_file_id"]:
                        http.delete(f"/files/{name}")
    except KeyboardInterrupt:
        if note.exists():
            print("\nThe job goes on. Run the same command to pick it up again.", file=sys.stderr)
        raise
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, json.JSONDecodeError) as error:
        raise CommandError(f"cannot use the gateway at {url}: {error}") from None
    except OSError as error:
        raise CommandError(str(error)) from None
    for problem in (batch["errors"] or {}).get("data", ()):
        place = f"{source}:{problem['line']}" if problem["line"] else source
        print(f"llmproxy: {place}: {printable(problem['message'])}", file=sys.stderr)
    counts = batch["request_counts"]
    if as_json:
        print(json.dumps(batch))
    elif has_results:
        print(f"{counts['completed']} succeeded and {counts['failed']} failed. The results are in {output}.")
    return int(batch["status"] != "completed" or counts["failed"] > 0)


def _find_or_submit(http: httpx.Client, source: Path, note: Path) -> Any:
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        noted, _, name = (note.read_text() if note.exists() else "").partition(" ")
        if noted == digest and (reply := http.get(f"/batches/{name}")).status_code != 404:
            return _checked(reply).json()
        TemporaryFile(dir=note.parent).close()  # A folder that cannot be written is found before any work.
        file.seek(0)
        uploaded = _checked(
            http.post("/files", data={"purpose": "batch"}, files={"file": (source.name, file)})
        )
    endpoint = "/v1/chat/completions"
    with suppress(ValueError, LookupError, TypeError, StopIteration):  # The gateway says what is wrong.
        endpoint = next(_requests(source))["url"]
    order = {"input_file_id": uploaded.json()["id"], "endpoint": endpoint, "completion_window": "24h"}
    if (reply := http.post("/batches", json=order)).is_client_error:
        http.delete(f"/files/{order['input_file_id']}")
    batch = _checked(reply).json()
    note.write_text(f"{digest} {batch['id']}")
    return batch


def _wait(http: httpx.Client, batch: Any) -> Any:
    """It outlasts a restart of the gateway, as the job does."""
    began = logged_at = time.monotonic()
    done_before, trouble = _done(batch), ""
    while batch["status"] not in _ENDED:
        now, done, total = time.monotonic(), _done(batch), batch["request_counts"]["total"]
        filled = _BAR * done // (total or 1)
        text = f"[{'#' * filled:{_BAR}}] {done}/{total}, {batch['request_counts']['failed']} failed"
        if done > done_before:
            rate = (done - done_before) / (now - began)
            text += f", {rate:.1f}/s, {timedelta(seconds=round((total - done) / rate))} left"
        if sys.stderr.isatty():
            print(f"\r{text}{trouble}\x1b[K", end="", file=sys.stderr, flush=True)
        elif now - logged_at >= _LOG_INTERVAL:
            logged_at = now
            print(text + trouble, file=sys.stderr)
        time.sleep(_POLL_INTERVAL)
        trouble = " (the gateway does not answer)"
        with suppress(httpx.TransportError):
            if not (reply := http.get(f"/batches/{batch['id']}")).is_server_error:
                batch, trouble = _checked(reply).json(), ""
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    return batch


def _write_results(http: httpx.Client, batch: Any, source: Path, output: Path) -> None:
    with TemporaryFile(dir=output.parent) as fetched:
        for name in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            with http.stream("GET", f"/files/{name}/content") as reply:
                fetched.writelines(_checked(reply).iter_bytes())
        fetched.seek(0)
        offsets, offset = {}, 0
        for line in fetched:
            offsets[json.loads(line)["custom_id"]] = offset
            offset += len(line)
        with output.open("wb") as results:
            try:
                for request in _requests(source):
                    fetched.seek(offsets[request["custom_id"]])
                    results.write(fetched.readline())
            except (ValueError, LookupError, TypeError):
                raise CommandError(f"{source} has changed since it was sent as {batch['id']}") from None


def _requests(source: Path) -> Iterator[Any]:
    with source.open("rb") as file:
        for line in file:
            if text := line.removeprefix(BOM_UTF8).strip():
                yield json.loads(text)


def _done(batch: Any) -> int:
    return int(batch["request_counts"]["completed"] + batch["request_counts"]["failed"])


def _checked(reply: httpx.Response) -> httpx.Response:
    if reply.is_success:
        return reply
    reply.read()
    message = f"{reply.url} answered with status {reply.status_code}"
    with suppress(ValueError, LookupError, TypeError):
        message = printable(reply.json()["error"]["message"])
    raise CommandError(message + (" Pass --key." if reply.status_code == 401 else ""))
