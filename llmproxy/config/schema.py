"""Every key of the config file. Plugins check their own parameters when the registry builds them.

A field's docstring is what editors and docs/reference.md show. After changing one, run `make reference`.
"""

import re
from enum import StrEnum
from hashlib import sha256
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from llmproxy.config.store_url import check_store_url
from llmproxy.config.values import (
    Address,
    ConfigPath,
    Count,
    Duration,
    DurationOrZero,
    Fraction,
    Key,
    Listen,
    Name,
    Section,
    Size,
)

# `{type: name, parameter: value, ...}`, or the name alone.
PluginSpec = Annotated[Any, Field(json_schema_extra={"type": ["object", "string"]})]


class Criticality(StrEnum):
    """From the most to the least important."""

    CRITICAL = "critical"
    STANDARD = "standard"
    SHEDDABLE = "sheddable"
    BACKGROUND = "background"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((member for member in cls if member == str(value).lower()), None)


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError(f"{name!r} is not a header name; use letters, digits, - and _")
    return name


class Tls(Section):
    cert: ConfigPath
    """The PEM certificate, if you set `tls` to serve HTTPS."""
    key: ConfigPath
    """Its unencrypted PEM key."""


class Admin(Section):
    listen: Listen | None = None
    """The address of the dashboard and the admin API, which are off without it."""
    key: Key | None = None
    """The admin listener's key. It is required unless the address is loopback."""

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        if self.listen and not self.listen.is_loopback and not self.key:
            raise ValueError(
                f"{self.listen} is not loopback, so it needs a key; set admin.key or --admin-key"
            )
        return self


class State(Section):
    url: Annotated[SecretStr, AfterValidator(check_store_url)] | None = None
    """The Valkey or Redis server through which replicas share state."""
    prefix: Name = "llmproxy"
    """The start of every key there. Give each deployment its own."""
    timeout: Duration = 0.1
    """The longest that a request waits for the store."""


class Tracing(Section):
    endpoint: Name
    """The OTLP/HTTP URL that traces go to, if you set `tracing`."""
    sample: Fraction = 1
    """The share of new traces that are kept. A caller's own decision wins."""


class OverLimit(StrEnum):
    REJECT = "reject"
    DEMOTE = "demote"  # The request runs as background work.


def _sha256_digest(text: str) -> str:
    digest = text.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("must be the key's SHA-256 as 64 hex digits; `llmproxy key NAME` makes both")
    if digest == sha256(b"").hexdigest():
        raise ValueError("is the digest of an empty key; `llmproxy key NAME` makes a key and its digest")
    return digest


Allowance = Annotated[int, Field(gt=0, le=10**15)]


class ClientKey(Section):
    name: Name
    """What logs, metrics and reports call the key."""
    key: Key | None = None
    """The secret that the client sends. Give either this or `key_sha256`."""
    key_sha256: Annotated[str, AfterValidator(_sha256_digest)] | None = None
    """The secret's SHA-256 in hex, as `llmproxy key NAME` prints it."""
    models: frozenset[str] | None = None
    """The only models that it may use, with their aliases."""
    max_criticality: Criticality = Criticality.CRITICAL
    """The highest criticality that its requests can have."""
    max_concurrent: Count | None = None
    """How many requests it may have open at once."""
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1
    """Its share of the tokens while requests have to wait."""
    requests_per_minute: Allowance | None = None
    """Its budget of requests for a minute."""
    tokens_per_minute: Allowance | None = None
    """Its budget of tokens for a minute."""
    tokens_per_day: Allowance | None = None
    """Its budget of tokens for a day."""
    over_limit: OverLimit = OverLimit.REJECT
    """Over a budget, `reject` answers 429, and `demote` makes the request background work."""
    cache_group: Name | None = None
    """Keys of one group share cached prompts."""

    @property
    def digest(self) -> bytes:
        if self.key:
            return sha256(self.key.get_secret_value().encode()).digest()
        return bytes.fromhex(self.key_sha256 or "")

    @property
    def has_budget(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.tokens_per_day)

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if self.key and self.key_sha256:
            raise ValueError("has both `key` and `key_sha256`; remove one")
        if not (self.key or self.key_sha256):
            raise ValueError("needs `key` or `key_sha256`; add it, or run `llmproxy key NAME` for a new one")
        return self


class Auth(Section):
    required: bool = False
    """If there are no keys, admit nobody instead of everyone."""
    separate_caches: bool | None = None
    """Keep keys' prompts apart in the caches. If unset, it is on when keys have several names."""
    keys: tuple[ClientKey, ...] = ()

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        # Two keys may share a name: that is how a key is rotated without losing its sessions.
        if len({entry.digest for entry in self.keys}) < len(self.keys):
            raise ValueError("two entries have the same key; give each a key of its own")
        return self


class Metering(Section):
    exact: bool | None = None
    """Ask engines for every stream's usage. If unset, it is on for client keys and while recording."""
    calibrate: bool = True
    """With `exact: false`, have vLLM count a prompt now and then, to improve the estimates."""


class Cors(Section):
    origins: tuple[str, ...] = ()
    """The origins whose web pages may call the proxy, or `*`."""


class Limits(Section):
    max_body: Size = 64 * 2**20
    """The largest request body."""
    max_buffered: Size = 2**30
    """The memory for all request bodies together."""


class Queue(Section):
    max_requests: Annotated[int, Field(ge=0)] = 65_536
    """How many requests may wait in the proxy."""
    max_bytes: Size = 512 * 2**20
    """The total size of the waiting requests' bodies."""
    timeout: Duration = 60
    """How long a request may wait for an endpoint below `max_in_flight`."""


class PoolTimeouts(Section):
    connect: Duration = 3
    """How long it may take to connect to an endpoint."""
    first_token: Duration = 600
    """How long a stream may take to give its first token."""
    idle: Duration = 120
    """How long a stream may be silent after that. If unset, a busy engine gets longer."""
    reply: Duration = 3600
    """How long an unstreamed reply may take, and a client may leave a reply unread."""
    commit: Duration = 30
    """How often a silent stream gets a heartbeat."""


class Timeouts(PoolTimeouts):
    request: Duration = 120
    """How long a client may take to send its request."""
    grace: DurationOrZero = 3
    """How long the proxy still takes new requests after SIGTERM."""
    drain: DurationOrZero = 300
    """How long it waits for running requests after SIGTERM."""

    @property
    def idle_is_default(self) -> bool:
        return "idle" not in self.model_fields_set


class Retries(Section):
    attempts: Count = 3
    """The most attempts for one request, including the first."""
    budget: Annotated[float, Field(ge=0)] = 0.2
    """How many retries each request adds to its pool's budget."""


class Resume(Section):
    enabled: bool = True
    """Continue a cut stream on another endpoint."""
    attempts: Count = 2
    """How many cuts one stream may survive."""
    method: Literal["ids", "text"] = "ids"
    """It has no effect, since the way to continue is found out for each server."""
    allow: frozenset[Literal["stop", "seed", "penalties"]] = frozenset()
    """Also resume requests with a `seed` or `penalties`. `stop` is always resumed."""


class Sessions(Section):
    header: Annotated[str, AfterValidator(_header_name)] = "Session-ID"
    """The header that names a session."""
    ttl: Duration = 3600
    """How long an idle session lasts."""
    response_ttl: Duration = 86400
    """How long the proxy remembers which endpoint holds a stored response."""
    max_entries: Count = 1_000_000
    """The most sessions that it remembers, and the most such responses."""


class Responses(Section):
    store: bool = False
    """Keep Responses in the gateway, so that conversations outlive their servers."""
    keep: Duration = 30 * 86400
    """How long a response is kept."""
    max_storage: Size = 10 * 2**30
    """The room for responses. Beyond it, the key with the most loses its oldest."""


class Batches(Section):
    enabled: bool = True
    """Take files and run batch jobs. While it is off, unfinished jobs wait."""
    keep: Duration = 30 * 86400
    """How long files and ended jobs are kept."""
    max_storage: Size = 10 * 2**30
    """The room for files and results. Beyond it, uploads are refused and jobs wait."""


class Record(Section):
    """A recording of the traffic's shape, for `llmproxy replay` and `llmproxy plan`. It holds no text."""

    path: ConfigPath | None = None
    """The file that gets a line for each request. An earlier recording in it is continued. Off unless set."""
    max_size: Size = 2**30
    """Recording stops when the file has this size, and goes on when you move the file away."""


class Topology(Section):
    hostname: str = ""
    """The host that this proxy runs on, for requests with no `X-Topology-Key`."""
    rack: str = ""
    """The proxy's rack."""
    zone: str = ""
    """The proxy's zone."""
    region: str = ""
    """The proxy's region."""


class Expose(Section):
    metrics: bool = True
    """Serve `/metrics` on `listen`."""
    endpoint_header: bool = True
    """Send the `X-LLMProxy-` headers in replies."""


class Log(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`."""
    format: Literal["text", "json"] = "text"
    """`text`, or `json` for one object on each line."""
    access: bool = True
    """Log a line for each request, whatever the level."""


class Saturation(Section):
    waiting: Annotated[int, Field(ge=0)] = 5
    """An endpoint is saturated if more requests than this wait in its engine."""
    kv_use: Fraction = 0.8
    """It is also saturated if its KV cache use is above this and any request waits."""


class Monitoring(Section):
    metrics: Duration = 0.5
    """The time between scrapes of an endpoint's metrics."""
    health: Duration = 1
    """The time between health probes."""
    models: Duration = 5
    """The time between readings of an endpoint's model list."""
    timeout: Duration = 5
    """How long a scrape, a probe or a reading may take."""


class Ejection(Section):
    failures: Count = 3
    """How many failed requests in a row eject an endpoint."""
    stall: Duration = 60
    """How long an endpoint may have requests and compute nothing."""
    backoff: Duration = 1
    """How long an ejected endpoint waits for its first trial."""
    max_backoff: Duration = 60
    """The longest wait between trials."""
    slow_start: DurationOrZero = 10
    """How long a recovered endpoint takes to get its full share again."""


class Hold(Section):
    enabled: bool | None = None
    """Hold requests under overload. If unset, it is on under `balanced` only."""
    max_wait: Duration | None = None
    """The longest hold, except of background work. If unset, the reason and the load decide."""


class SchedulerConfig(Section):
    filters: tuple[PluginSpec, ...] = ()
    scorers: tuple[PluginSpec, ...] = ()


class Split(Section):
    """Prefill and decode run on separate servers, whose roles come from the label `llm-d.ai/role`."""

    connector: Literal["nixl", "mooncake", "sglang"] = "nixl"
    """If you set `split`, how the cache is transferred: `nixl`, `mooncake` or `sglang`."""
    min_uncached: Annotated[int, Field(ge=0)] = 2048
    """Split only prompts with this many uncached tokens. With `sglang`, all are split."""
    scheduler: PluginSpec = None
    """What chooses among the nearest prefill servers, written as `scheduler` is."""
    lease: Duration = 30
    """vLLM's `kv_lease_duration`, for `nixl`."""
    bootstrap_port: Annotated[int, Field(gt=0, lt=2**16)] = 8998
    """The prefill servers' bootstrap port, for `mooncake` and `sglang`."""
    local_prefill: bool = False
    """It has no effect."""


class PoolConfig(Section):
    discovery: Annotated[tuple[PluginSpec, ...], Field(min_length=1)]
    """A list of sources of endpoints."""
    api_key: Key | None = None
    """The key that the endpoints require."""
    ca: ConfigPath | None = None
    """PEM certificates to trust for `https` endpoints, instead of the system's."""
    expose_models: bool = True
    """Let clients ask for the models that the endpoints list."""
    accept_unlisted: bool = False
    """Also take model names that no pool lists."""
    max_in_flight: Count | None = None
    """The most requests that each endpoint gets at once. Further ones wait."""
    scheduler: PluginSpec = "balanced"
    """A preset's name, or your own `filters` and `scorers`."""
    pre_schedule: PluginSpec = "ready"
    """The plugin that says which endpoints to choose among, such as `scale-from-zero`."""
    extractors: tuple[PluginSpec, ...] = ("topology",)
    """The plugins that give endpoints their attributes."""
    timeouts: PoolTimeouts = PoolTimeouts()
    """Overrides the top-level `connect`, `first_token`, `idle`, `reply` and `commit`."""
    saturation: Saturation = Saturation()
    monitor: Monitoring = Monitoring()
    ejection: Ejection = Ejection()
    hold: Hold = Hold()
    resume: Resume = Resume()
    """Overrides the top-level `resume`. An external pool resumes only if this enables it."""
    kv_events: bool = True
    """Follow the engines' KV events, if they publish any."""
    split: Split | None = None
    external: bool = False
    """Treat the pool as someone else's service."""

    @model_validator(mode="after")
    def _splits_only_our_servers(self) -> Self:
        if self.split and self.external:
            raise ValueError("someone else's service cannot be split; remove `split` or `external`")
        return self

    @property
    def exposes_models(self) -> bool:
        return self.expose_models and not self.external

    @property
    def holds(self) -> bool:
        return self.scheduler == "balanced" if self.hold.enabled is None else self.hold.enabled


class Group(Section):
    """Pools that share GPUs. Each names the group in its `scale-from-zero` plugin."""

    capacity: Count = 1
    """How many of the group's pools may be awake at once."""
    min_awake: DurationOrZero = 30
    """How long a pool that has woken is safe from being displaced."""
    max_wait: DurationOrZero = 60
    """How long a pool waits before it displaces a busy one, but at most half of its `wait`."""


class Target(Section):
    name: Name
    """The model name that endpoints are sent, instead of the client's."""
    weight: Annotated[float, Field(ge=0)] = 1
    """The target's share of the conversations. Give one to all targets or to none."""
    pool: str | None = None
    """The pool that serves this target, if it differs from `pool`."""


class Fallback(Section):
    name: Name
    """A model to try if the one before it is down, is full or fails before its first token."""
    pool: str | None = None
    """The pool that serves the fallback."""
    after: Duration | None = None
    """Also try it once the model before it has kept a request waiting this long."""


class ModelConfig(Section):
    pool: str | None = None
    """The pool that serves the model. If unset, it is the first that lists it."""
    criticality: Criticality = Criticality.STANDARD
    """`critical`, `standard`, `sheddable` or `background`."""
    aliases: tuple[Name, ...] = ()
    """More names that clients may use for the model."""
    targets: tuple[Target, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()

    @model_validator(mode="after")
    def _drawable(self) -> Self:
        if self.targets and not any(target.weight for target in self.targets):
            raise ValueError("every target weighs 0; give one a weight above 0")
        if len({"weight" in target.model_fields_set for target in self.targets}) > 1:
            raise ValueError("only some targets have a weight; give one to all of them or to none")
        return self


class Config(Section):
    listen: Listen = Address("127.0.0.1", 8080)
    """The address that clients connect to."""
    reuse_port: bool = False
    """Share the port with other replicas on this machine."""
    tls: Tls | None = None
    admin: Admin = Admin()
    auth: Auth = Auth()
    metering: Metering = Metering()
    cors: Cors = Cors()
    limits: Limits = Limits()
    queue: Queue = Queue()
    timeouts: Timeouts = Timeouts()
    retries: Retries = Retries()
    resume: Resume = Resume()
    sessions: Sessions = Sessions()
    responses: Responses = Responses()
    batches: Batches = Batches()
    record: Record = Record()
    data_dir: Literal["none"] | ConfigPath | None = None
    """The data folder, or `none` to keep all in memory. If unset, it is in your state folder."""
    state: State = State()
    topology: Topology = Topology()
    expose: Expose = Expose()
    log: Log = Log()
    tracing: Tracing | None = None
    pools: dict[Name, PoolConfig] = Field(default_factory=dict)
    groups: dict[Name, Group] = Field(default_factory=dict)
    models: dict[Name, ModelConfig] = Field(default_factory=dict)

    @property
    def metering_in_force(self) -> Metering:
        """A recording needs the engines' counts of tokens, even for requests without a key."""
        is_needed = self.record.path and self.metering.exact is None
        return self.metering.model_copy(update={"exact": True}) if is_needed else self.metering

    def timeouts_of(self, pool: PoolConfig) -> Timeouts:
        return self.timeouts.model_copy(update=pool.timeouts.model_dump(exclude_unset=True))

    def resume_of(self, pool: PoolConfig) -> Resume:
        """Someone else's service would charge for the probes of a resume, and would not take token ids."""
        default = {"enabled": False} if pool.external else {}
        return self.resume.model_copy(update=default | pool.resume.model_dump(exclude_unset=True))

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        taken = set(self.models)
        for name, model in self.models.items():
            for pool in (
                model.pool,
                *(target.pool for target in model.targets),
                *(fallback.pool for fallback in model.fallbacks),
            ):
                if pool is not None and pool not in self.pools:
                    known = ", ".join(self.pools) or "none"
                    raise ValueError(f"models.{name}: there is no pool {pool!r}; the pools are: {known}")
            for alias in model.aliases:
                if alias in taken:
                    raise ValueError(f"models.{name}.aliases: {alias!r} already names a model; remove one")
                taken.add(alias)
        return self
