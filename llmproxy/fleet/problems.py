"""What is wrong with an endpoint, in sentences for its operator.

Any part may `report` a problem under a topic of its own, and withdraws it the same way. A sentence names the
cause and the cure. It holds no secret, and leaves out the endpoint's name, so that equal problems can be
grouped. A problem never moves traffic: `Health` and `Access` do that.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from llmproxy.fleet.access import Access
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.roles import label_problems

log = logging.getLogger(__name__)

# An endpoint with a problem under one of these topics cannot serve.
DOWN = "down"
ACCESS = "access"
REFUSALS = "refusals"


def report(pool: Pool, endpoint: Endpoint, topic: str, sentence: str | None, *, quiet: bool = False) -> None:
    """Replaces the topic's problem, or withdraws it for None. It is logged when its cause is new."""
    problems = endpoint.health.problems
    if sentence is None:
        problems.pop(topic, None)
    elif (earlier := problems.get(topic, "")) != sentence:
        problems[topic] = sentence
        if not quiet and earlier.partition(". ")[0] != sentence.partition(". ")[0]:
            log.warning("Endpoint %s of pool %s: %s", endpoint.name, pool.name, sentence)


@contextmanager
def tracking_access(pool: Pool, endpoint: Endpoint) -> Iterator[Access]:
    """Every change to an endpoint's access is made inside this, so that its pool and its problems follow."""
    access = endpoint.health.access
    standing = access.state
    yield access
    if not access.is_refusing:
        report(pool, endpoint, REFUSALS, None)
    if access.state is not standing:
        pool.changed()


def is_misconfigured(endpoint: Endpoint) -> bool:
    """Whether its key or its path is taken to be wrong."""
    return ACCESS in endpoint.health.problems or REFUSALS in endpoint.health.problems


def problems_of(endpoint: Endpoint) -> list[str]:
    """Those that keep it from serving come first."""
    health = endpoint.health
    problems = dict(health.problems)
    if not endpoint.config.split:  # A reload has turned splitting off, so nothing would withdraw these.
        problems = {topic: text for topic, text in problems.items() if not topic.startswith("split: ")}
    if health.state is State.EJECTED and DOWN not in problems:
        problems[DOWN] = (
            f"It was ejected ({health.reason}), and will get a trial request after a pause. "
            "If that keeps happening, read the server's own log, and restart it."
        )
    if ACCESS in problems:
        problems.pop(REFUSALS, None)  # It has the same cause.
    faults = [problems.pop(topic) for topic in (DOWN, ACCESS, REFUSALS) if topic in problems]
    of_labels = label_problems(endpoint.spec) if endpoint.config.split else ()
    return [*faults, *of_labels, *problems.values()]
