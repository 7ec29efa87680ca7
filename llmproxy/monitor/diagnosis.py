"""Turns an endpoint's pages into its problems, and into a doubt about its key and its path.

It fetches nothing. The watcher and `llmproxy doctor` hand it the pages, in any order.
"""

from collections.abc import Mapping
from time import monotonic

from llmproxy.fleet.access import DENIED, Suspicion
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import ACCESS, DOWN, report, tracking_access
from llmproxy.monitor import advice
from llmproxy.monitor.advice import NO_SUCH_PAGE
from llmproxy.monitor.poller import HEALTH, METRICS, MODELS
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.model_list import ListedModel
from llmproxy.upstream.fetch import Page

_MODELS = "models"
_METRICS = "metrics"
_CACHING = "caching"
_SLEEP = "sleep"
_OF_A_RUNNING_SERVER = (ACCESS, _MODELS, _METRICS, _CACHING, _SLEEP)


def passes(page: Page) -> bool:
    """A server that has no such page, or keeps it from us, has still shown that it is running."""
    return 200 <= page.status < 300 or page.status in DENIED + NO_SUCH_PAGE


class Diagnosis:
    def __init__(self, pool: Pool, endpoint: Endpoint) -> None:
        self._pool = pool
        self._endpoint = endpoint
        self._health: Page | None = None  # It is None unless the last probe passed.
        # These two are None unless the page could not be read.
        self._bad_models: Page | None = None
        self._bad_metrics: Page | None = None
        self._metrics: EngineMetrics | None = None
        self._has_key = False

    def probe_passed(self, page: Page, *, has_key: bool) -> None:
        """`has_key` is about the polls, which during a reload are ahead of the pool's config."""
        if self._health is None and self._bad_metrics and not passes(self._bad_metrics):
            self._bad_metrics = None  # The scrape failed because the server was down or still loading.
        self._health = _without_body(page)
        self._has_key = has_key
        self._report(DOWN, None)
        self.review()

    def probe_failed(self, target: str, page: Page, *, is_expected: bool) -> None:
        """Call this once the endpoint's health knows of the failure."""
        endpoint = self._endpoint
        self._health = None
        state = endpoint.health.state
        if page.failure is Failure.REFUSED:
            with tracking_access(self._pool, endpoint) as access:
                access.forget_requests(monotonic())
        if state is State.READY:
            return  # One failed probe is not yet a problem.
        self._withdraw(_OF_A_RUNNING_SERVER)
        was_ready = state is State.EJECTED
        sentence = None if is_expected else advice.down(endpoint.spec, target, page, was_ready=was_ready)
        # An ejection has its own line in the log, and a drained server is often stopped on purpose.
        report(self._pool, endpoint, DOWN, sentence, quiet=was_ready or bool(endpoint.overrides))

    def listed(self, page: Page, *, is_readable: bool) -> None:
        """A listing is a part of a probe, whose end reviews it."""
        self._bad_models = None if is_readable else _without_body(page)

    def scraped(self, page: Page, metrics: EngineMetrics | None) -> None:
        self._metrics = metrics
        # A server that has gone is for the probe to report.
        is_gone = page.failure in (Failure.REFUSED, Failure.UNREACHABLE, Failure.EXHAUSTED)
        self._bad_metrics = None if metrics or is_gone else _without_body(page)
        self.review()

    def sleep_checked(self, unreadable: Page | None) -> None:
        self._report(_SLEEP, advice.no_sleep_route(unreadable) if unreadable else None)

    def forget(self) -> None:
        self._withdraw((DOWN, *_OF_A_RUNNING_SERVER))
        with tracking_access(self._pool, self._endpoint) as access:
            access.polled(Suspicion.NONE, monotonic())
            access.forget_requests(monotonic())

    def review(self) -> None:
        """Brings the problems up to date with the pages seen so far."""
        if self._health is None:
            return
        doubt, sentence = self._doubt(self._health)
        with tracking_access(self._pool, self._endpoint) as access:
            access.polled(doubt, monotonic())
        is_locked_out = sentence is not None and not access.has_served
        self._report(ACCESS, sentence if is_locked_out else None)
        # With a wrong key or path the other pages fail too, which is no problem of their own.
        self._report(_MODELS, None if is_locked_out else self._models_problem())
        self._report(_METRICS, None if is_locked_out else self._metrics_problem())
        is_caching_off = self._metrics is not None and not self._metrics.prefix_caching
        self._report(_CACHING, advice.NO_PREFIX_CACHING if is_caching_off else None)

    @property
    def key_works_elsewhere(self) -> bool:
        """Whether another of the pool's servers lists its models to us."""
        return any(
            other.health.access.suspicion is Suspicion.NONE and other.models
            for other in self._pool.by_name.values()
            if other is not self._endpoint and other.health.state is State.READY
        )

    def _doubt(self, health: Page) -> tuple[Suspicion, str | None]:
        """Also gives the problem, if the doubt is strong enough to set the endpoint aside."""
        models = self._bad_models
        if denial := self._denial():
            target, page = denial
            if not self._has_key:
                return Suspicion.STRONG, advice.missing_key(target, page)
            # A 403 may also come from a proxy that lets only inference through.
            suspicion = Suspicion.CERTAIN if page.status == 401 else Suspicion.STRONG
            return suspicion, advice.wrong_key(target, page, works_elsewhere=self.key_works_elsewhere)
        if models is None or (self._endpoint.models and models.status not in NO_SUCH_PAGE):
            return Suspicion.NONE, None
        if models.status in NO_SUCH_PAGE and health.status in NO_SUCH_PAGE and self._metrics is None:
            return Suspicion.STRONG, advice.wrong_path(
                self._endpoint.spec, f"{MODELS} and no {HEALTH}", models
            )
        return Suspicion.SLIGHT, None

    def _denial(self) -> tuple[str, Page] | None:
        """Gives the page that is guarded as inference is, if it was denied to us."""
        if self._bad_models and self._bad_models.status in DENIED:
            return MODELS, self._bad_models
        # llama.cpp shows its models to anyone, and guards its metrics. vLLM does the opposite.
        if self._bad_metrics and self._bad_metrics.status in DENIED and _is_llamacpp(self._endpoint.models):
            return METRICS, self._bad_metrics
        return None

    def _models_problem(self) -> str | None:
        page = self._bad_models
        if page is None or self._is_for_clients(page):
            return None
        return advice.no_model_list(page, keeps_last=bool(self._endpoint.models))

    def _is_for_clients(self, page: Page) -> bool:
        """In a pool that passes on its clients' keys, a guarded page is as it should be."""
        return page.status in DENIED and not self._has_key

    def _metrics_problem(self) -> str | None:
        if self._bad_metrics:
            return advice.no_metrics(self._bad_metrics)
        metrics = self._metrics
        if metrics and metrics.kv_use is None and metrics.engine != "llamacpp":
            return advice.NO_KV_GAUGE
        return None

    def _report(self, topic: str, sentence: str | None) -> None:
        report(self._pool, self._endpoint, topic, sentence)

    def _withdraw(self, topics: tuple[str, ...]) -> None:
        for topic in topics:
            self._report(topic, None)


def _without_body(page: Page) -> Page:
    return page._replace(body=b"")


def _is_llamacpp(models: Mapping[str, ListedModel] | None) -> bool:
    first = next(iter(models.values()), None) if models else None
    return first is not None and first.entry.get("owned_by") == "llamacpp"
