"""Asks each vLLM server for one token, whose reply shows which streams the server can take over."""

import asyncio

from llmproxy.app.doctor.findings import Finding, Level
from llmproxy.config.schema import Resume
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import is_misconfigured
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.resume.obstacles import IDS_FLAG
from llmproxy.protocol.resume.server import Traits, read_traits, traits_request
from llmproxy.protocol.routes import RESPONSES_PATH
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.fetch import fetch_reply


async def check_resuming(pool: Pool, config: Resume, connector: Connector) -> list[Finding]:
    """Call this after the endpoints were scraped. A limit that an operator may choose is no warning."""
    if not config.enabled:
        return []
    servers = [each for each in pool.endpoints if _may_be_asked(each)]
    traits = await asyncio.gather(*(_traits_of(server, connector) for server in servers))
    texts = []
    if count := sum(each.takes_ids is False for each in traits):
        texts.append(
            f"{count} of {len(servers)} vLLM servers ignore a prompt's token ids, so they take over a stream "
            f"that is cut in its text, but not one cut inside its reasoning. vLLM's {IDS_FLAG} allows that."
        )
    if "penalties" not in config.allow and (count := sum(bool(each.penalties) for each in traits)):
        texts.append(
            f"{count} of {len(servers)} vLLM servers have a presence or frequency penalty in their "
            "generation config, so they take over no stream that uses it. "
            "`penalties` in resume.allow lets them."
        )
    return [Finding(Level.OK, f"pool {pool.name}, resuming", text) for text in texts]


def _may_be_asked(endpoint: Endpoint) -> bool:
    metrics = endpoint.metrics
    is_awake_vllm = metrics is not None and metrics.engine == "vllm" and not metrics.asleep
    return is_awake_vllm and bool(endpoint.models) and decodes(endpoint) and not is_misconfigured(endpoint)


async def _traits_of(server: Endpoint, connector: Connector) -> Traits:
    body = traits_request(next(iter(server.models or ())), stream=False)
    lines = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nUser-Agent: llmproxy\r\n\r\n"
    head = connector.head(server.spec, "POST", RESPONSES_PATH, lines)
    page = await fetch_reply(connector, server.spec, [head, body], connector.connect_timeout)
    return read_traits(parse_object(page.body) or {})
