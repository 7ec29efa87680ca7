"""Puts vLLM engines to sleep and wakes them. The monitor asks `/is_sleeping` with every probe."""

import asyncio
import logging

from llmproxy.config.values import Duration
from llmproxy.protocol.failure import Failure
from llmproxy.scale_from_zero.activators.contract import ActivationError, ActivationTarget
from llmproxy.upstream.fetch import Page, fetch

log = logging.getLogger(__name__)

_NO_SUCH_ROUTE = "; start vLLM with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode"


class VllmSleepActivator:
    def __init__(self, *, timeout: Duration = 120) -> None:
        self._timeout = timeout

    async def up(self, target: ActivationTarget) -> None:
        """Succeeds if any engine wakes, because one is enough to serve."""
        pages = await self._post(target, "/wake_up")
        failed = {name: page for name, page in pages.items() if not 200 <= page.status < 300}
        if len(failed) == len(pages):
            raise ActivationError(
                "no engine accepted /wake_up", _describe(failed) or "there are no endpoints"
            )
        if failed:
            log.warning(
                "Pool %s: not every engine accepted /wake_up: %s", target.pool.name, _describe(failed)
            )

    async def down(self, target: ActivationTarget) -> None:
        """Uses level 1, which keeps the weights in CPU memory. After level 2 a woken engine has none."""
        pages = await self._post(target, "/sleep?level=1")
        # An engine that refuses the connection has stopped, which frees its GPU just as well.
        failed = {
            name: page
            for name, page in pages.items()
            if not 200 <= page.status < 300 and page.failure is not Failure.REFUSED
        }
        if failed:
            raise ActivationError("not every engine accepted /sleep", _describe(failed))

    async def _post(self, target: ActivationTarget, path: str) -> dict[str, Page]:
        specs = [endpoint.spec for endpoint in target.pool.endpoints]
        pages = await asyncio.gather(
            *(fetch(target.connector, spec, path, self._timeout, "POST") for spec in specs)
        )
        return {spec.name: page for spec, page in zip(specs, pages, strict=True)}


def _describe(pages: dict[str, Page]) -> str:
    advice = _NO_SUCH_ROUTE if any(page.status == 404 for page in pages.values()) else ""
    return ", ".join(f"{name} ({page})" for name, page in pages.items()) + advice
