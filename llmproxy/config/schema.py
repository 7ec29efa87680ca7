"""Every key of the config file. Plugins check their own parameters when the registry builds them."""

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
    key: ConfigPath


class Admin(Section):
    listen: Listen | None = None
    key: Key | None = None

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        if self.listen and not self.listen.is_loopback and not self.key:
            raise ValueError(
                f"{self.listen} is not loopback, so it needs a key; set admin.key or --admin-key"
            )
        return self


class State(Section):
    url: Annotated[SecretStr, AfterValidator(check_store_url)] | None = None
    prefix: Name = "llmproxy"
    timeout: Duration = 0.1


class Tracing(Section):
    endpoint: Name
    sample: Fraction = 1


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
    key: Key | None = None
    key_sha256: Annotated[str, AfterValidator(_sha256_digest)] | None = None
    models: frozenset[str] | None = None
    max_criticality: Criticality = Criticality.CRITICAL
    max_concurrent: Count | None = None
    weight: Annotated[float, Field(ge=1e-6, le=1e6)] = 1
    requests_per_minute: Allowance | None = None
    tokens_per_minute: Allowance | None = None
    tokens_per_day: Allowance | None = None
    over_limit: OverLimit = OverLimit.REJECT
    cache_group: Name | None = None  # The keys of one group share cached prompts.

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
    separate_caches: bool | None = None  # None separates them as soon as keys have several names.
    keys: tuple[ClientKey, ...] = ()

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        # Two keys may share a name: that is how a key is rotated without losing its sessions.
        if len({entry.digest for entry in self.keys}) < len(self.keys):
            raise ValueError("two entries have the same key; give each a key of its own")
        return self


class Metering(Section):
    exact: bool | None = None  # None turns it on for the requests that have a client key.
    calibrate: bool = True


class Cors(Section):
    origins: tuple[str, ...] = ()


class Limits(Section):
    max_body: Size = 64 * 2**20
    max_buffered: Size = 2**30


class Queue(Section):
    max_requests: Annotated[int, Field(ge=0)] = 65_536
    max_bytes: Size = 512 * 2**20
    timeout: Duration = 60


class PoolTimeouts(Section):
    connect: Duration = 3
    first_token: Duration = 600
    idle: Duration = 120
    reply: Duration = 3600
    commit: Duration = 30


class Timeouts(PoolTimeouts):
    request: Duration = 120
    grace: DurationOrZero = 3
    drain: DurationOrZero = 300

    @property
    def idle_is_default(self) -> bool:
        return "idle" not in self.model_fields_set


class Retries(Section):
    attempts: Count = 3
    budget: Annotated[float, Field(ge=0)] = 0.2


class Resume(Section):
    enabled: bool = True
    attempts: Count = 2
    # It has no effect, since the way to continue is found out for each server. Older files still set it.
    method: Literal["ids", "text"] = "ids"
    # With `seed` or `penalties`, a resumed reply is valid but may differ from what the parameter promises.
    # `stop` is always resumed.
    allow: frozenset[Literal["stop", "seed", "penalties"]] = frozenset()


class Sessions(Section):
    header: Annotated[str, AfterValidator(_header_name)] = "Session-ID"
    ttl: Duration = 3600
    response_ttl: Duration = 86400
    max_entries: Count = 1_000_000


class Responses(Section):
    store: bool = False
    keep: Duration = 30 * 86400
    max_storage: Size = 10 * 2**30


class Batches(Section):
    enabled: bool = True
    keep: Duration = 30 * 86400
    max_storage: Size = 10 * 2**30


class Record(Section):
    """A recording of the traffic's shape, for `llmproxy replay` and `llmproxy plan`. It holds no text."""

    path: ConfigPath | None = None
    """The file that gets a line for each request. An earlier recording in it is continued. Off unless set."""
    max_size: Size = 2**30
    """Recording stops when the file has this size, and goes on when you move the file away."""


class Topology(Section):
    hostname: str = ""
    rack: str = ""
    zone: str = ""
    region: str = ""


class Expose(Section):
    metrics: bool = True
    endpoint_header: bool = True


class Log(Section):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"
    access: bool = True


class Saturation(Section):
    waiting: Annotated[int, Field(ge=0)] = 5
    kv_use: Fraction = 0.8


class Monitoring(Section):
    metrics: Duration = 0.5
    health: Duration = 1
    models: Duration = 5
    timeout: Duration = 5


class Ejection(Section):
    failures: Count = 3
    stall: Duration = 60
    backoff: Duration = 1
    max_backoff: Duration = 60
    slow_start: DurationOrZero = 10


class Hold(Section):
    enabled: bool | None = None  # None leaves it to the scheduler: it is on under `balanced` only.
    max_wait: Duration | None = None  # None leaves it to the proxy, which goes by the reason and the load.


class SchedulerConfig(Section):
    filters: tuple[PluginSpec, ...] = ()
    scorers: tuple[PluginSpec, ...] = ()


class Split(Section):
    """Prefill and decode run on separate servers, whose roles come from the label `llm-d.ai/role`."""

    connector: Literal["nixl", "mooncake", "sglang"] = "nixl"
    min_uncached: Annotated[int, Field(ge=0)] = 2048  # With `sglang`, every request is split.
    # It chooses among the nearest prefill servers, and is written as a pool's `scheduler` is.
    scheduler: PluginSpec = None
    lease: Duration = 30  # This is vLLM's `kv_lease_duration`. Only `nixl` has one.
    bootstrap_port: Annotated[int, Field(gt=0, lt=2**16)] = 8998  # `mooncake` and `sglang` use it.
    local_prefill: bool = False  # It has no effect. Files that were written for earlier releases have it.


class PoolConfig(Section):
    discovery: Annotated[tuple[PluginSpec, ...], Field(min_length=1)]
    api_key: Key | None = None
    ca: ConfigPath | None = None
    expose_models: bool = True
    accept_unlisted: bool = False  # It also takes model names that no pool lists.
    max_in_flight: Count | None = None
    # A preset's name, or a SchedulerConfig.
    scheduler: PluginSpec = "balanced"
    pre_schedule: PluginSpec = "ready"
    extractors: tuple[PluginSpec, ...] = ("topology",)
    timeouts: PoolTimeouts = PoolTimeouts()
    saturation: Saturation = Saturation()
    monitor: Monitoring = Monitoring()
    ejection: Ejection = Ejection()
    hold: Hold = Hold()
    resume: Resume = Resume()
    kv_events: bool = True
    split: Split | None = None
    external: bool = False  # It is someone else's service.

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

    capacity: Count = 1  # how many of them may be awake at once
    min_awake: DurationOrZero = 30  # a pool that has woken keeps its place for this long
    max_wait: DurationOrZero = 60  # after this long, a waiting pool also displaces a busy one


class Target(Section):
    name: Name
    weight: Annotated[float, Field(ge=0)] = 1
    pool: str | None = None


class Fallback(Section):
    name: Name
    pool: str | None = None
    after: Duration | None = None  # How long the one before it may keep a request waiting.


class ModelConfig(Section):
    pool: str | None = None
    criticality: Criticality = Criticality.STANDARD
    aliases: tuple[Name, ...] = ()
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
    reuse_port: bool = False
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
