"""The topics that replicas and workers have in common. In the store, their names are those of format 1."""

from llmproxy.state.bus import Topic

EVENTS = Topic("events", kept_bytes=8 * 2**20, is_batched=True)
LOAD = Topic("load", is_batched=True, is_snapshot=True)
# Requests wait for these reports. A worker reads them when it needs them, but a replica has to be told.
LIMITS = Topic("limits")
WORKERS_LIMITS = LIMITS._replace(is_batched=True)
SCALING = Topic("scaling", is_batched=True, is_snapshot=True)
