"""The headers that vLLM reads beside a request's body."""

RANK = "X-data-parallel-rank"
TAG = "X-Session-ID"  # vLLM repeats it in the KV events of the request.
PRIORITY = "X-Vllm-Priority"
CREDENTIALS = frozenset({b"authorization", b"x-api-key"})
