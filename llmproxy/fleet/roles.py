"""Which part of a request an endpoint computes, in a pool that splits prefill from decode."""

from collections.abc import Iterator
from enum import StrEnum
from types import MappingProxyType

from llmproxy.config.schema import Split
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.endpoint_spec import EndpointSpec

ROLE_LABEL = "llm-d.ai/role"
BOOTSTRAP_PORT_LABEL = "bootstrap-port"


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    PREFILL_DECODE = "prefill-decode"


# These are llm-d's values. A server that also encodes media does the rest of its role as any other does.
_ROLES = MappingProxyType(
    {
        "": Role.DECODE,
        "decode": Role.DECODE,
        "prefill": Role.PREFILL,
        "encode-prefill": Role.PREFILL,
        "prefill-decode": Role.PREFILL_DECODE,
        "encode-prefill-decode": Role.PREFILL_DECODE,
        "both": Role.PREFILL_DECODE,
    }
)


def role_of(endpoint: Endpoint) -> Role | None:
    """Gives None in a pool without `split`, and for a label that names no role of ours."""
    return labelled_role(endpoint.spec) if endpoint.config.split else None


def labelled_role(spec: EndpointSpec) -> Role | None:
    return _ROLES.get(spec.labels.get(ROLE_LABEL, "").strip().lower())


def decodes(endpoint: Endpoint) -> bool:
    """Whether it may be given a client's request. In a pool without `split` the label means nothing."""
    return not endpoint.config.split or role_of(endpoint) in (Role.DECODE, Role.PREFILL_DECODE)


def prefills(endpoint: Endpoint) -> bool:
    """Whether it may compute a prompt for another server."""
    return role_of(endpoint) in (Role.PREFILL, Role.PREFILL_DECODE)


def bootstrap_port(spec: EndpointSpec, config: Split) -> int:
    """Prefill servers that share a host need a port each, so a label wins over the pool's setting."""
    return _labelled_port(spec) or config.bootstrap_port


def label_problems(spec: EndpointSpec) -> Iterator[str]:
    """Yields a sentence for each label that a pool with `split` cannot use."""
    if labelled_role(spec) is None:
        yield (
            f"It gets no requests, because its label {ROLE_LABEL} is {spec.labels[ROLE_LABEL]!r}. "
            "Use prefill, decode or prefill-decode."
        )
    if BOOTSTRAP_PORT_LABEL in spec.labels and not _labelled_port(spec):
        yield (
            f"Its label {BOOTSTRAP_PORT_LABEL} is ignored, because {spec.labels[BOOTSTRAP_PORT_LABEL]!r} "
            "is not a port. Use a number from 1 to 65535."
        )


def _labelled_port(spec: EndpointSpec) -> int | None:
    text = spec.labels.get(BOOTSTRAP_PORT_LABEL, "").strip()
    return int(text) if text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16 else None
