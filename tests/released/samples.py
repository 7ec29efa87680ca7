"""Files and URLs that the releases accepted. A release's `formats.json` holds what it read each as.

Samples may be added, and none may be changed or removed.
"""

import json

ENVIRON = {"KEY": "from-the-environment\n", "EMPTY": "", "TRICKY": "x: [y # ${KEY}"}


def saved_every_way(text):
    encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
    return {
        **{encoding: text.encode(encoding) for encoding in encodings},
        "utf-16-be with a mark": f"\ufeff{text}".encode("utf-16-be"),
        "two byte order marks": f"\ufeff{text}".encode("utf-8-sig"),
        "CRLF": text.replace("\n", "\r\n").encode(),
        "CR": text.replace("\n", "\r").encode(),
        "no-break spaces": text.replace(" ", "\xa0").encode(),
        "a Latin-1 comment": b"# caf\xe9\n" + text.encode(),
        "no final newline": text.rstrip().encode(),
    }


FULL_CONFIG = b"""
listen: "[::1]:9000"
reuse_port: yes
admin: {listen: 9001, key: "${KEY}"}
auth:
  keys:
    - {name: team, key: 0123, models: [chat, 1.10], max_criticality: Standard, max_concurrent: 4}
    - {name: team, key: rotated}
cors: {origins: ["https://app.test"]}
limits: {max_body: 1.5MiB, max_buffered: 2GB}
queue: {max_requests: 0, max_bytes: 1024, timeout: 1e1}
timeouts: {connect: 500ms, first_token: 2m, idle: 30, reply: 1h, commit: 5 s,
  request: .5, grace: 0, drain: 1d}
retries: {attempts: 2, budget: 0.5}
sessions: {header: X-Session, ttl: 10m, response_ttl: 2h, max_entries: 1_000}
state: {url: "rediss://:p%2Fw@valkey/1?ssl_ca_certs=ca.pem", prefix: blue, timeout: 50ms}
topology: {hostname: node-1, rack: 010, zone: no, region: 2026-01-02}
expose: {metrics: off, endpoint_header: false}
log: {level: debug, format: json, access: false}
tracing: {endpoint: "http://collector:4318", sample: 0.1}
groups:
  gpus: {capacity: 2, min_awake: 0, max_wait: 5m}
pools:
  llama:
    discovery:
      - {type: static, endpoints: ["gpu-1:8000", {url: "https://gpu-2/v1", name: two, labels: {spot: true}}]}
      - {type: file, path: backends.yaml, refresh: 2s}
      - {type: dns, name: vllm.test, port: 8000, record: a, nameservers: ["127.0.0.1:5353"], scheme: https}
      - {type: kubernetes, selector: app=vllm, namespace: llm, ports: [8000, 8001], context: test}
    api_key: backend-secret
    expose_models: false
    max_in_flight: 8
    extractors: [topology]
    timeouts: {connect: 1s, first_token: 1m, idle: 1m, reply: 5m, commit: 10s}
    saturation: {waiting: 0, kv_use: 0.9}
    monitor: {metrics: 1s, health: 2s, models: 10s, timeout: 3s}
    ejection: {failures: 5, stall: 2m, backoff: 2s, max_backoff: 30s, slow_start: 0}
    scheduler:
      filters:
        - context-length
        - {type: branch, when: {type: low-queue, threshold: 5}, then: [least-queue], otherwise: [shed]}
      scorers: [{type: prefix-cache, weight: 2}, {type: queue-depth, weight: -1}, kv-cache]
  sleeper:
    discovery: [{type: static, endpoints: ["gpu-3:8000"]}]
    scheduler: gateway
    pre_schedule:
      type: scale-from-zero
      wait: 2m
      idle: 10m
      group: gpus
      activator:
        type: webhook
        up: 'https://me:p[a]s\\s@hooks.test/up now?token=a+b'
        down: " HTTP://[::1]:9/down "
        headers: {X-Token: "${KEY}"}
models:
  chat:
    pool: llama
    criticality: critical
    aliases: [gpt-4]
    targets: [{name: v1, weight: 9}, {name: v2, weight: 1, pool: sleeper}]
"""
POOLS = 'pools:\n  default:\n    discovery: [{type: static, endpoints: ["gpu-1:8000"]}]\n'
SMALL_CONFIG = f"{POOLS}models:\n  é😀:  # a comment\n    pool: default\n"
AS_JSON = {
    "pools": {"default": {"discovery": [{"type": "static", "endpoints": ["http://gpu-1:8000"]}]}},
    "models": {"é😀": {"pool": None}},
    "retries": {"attempts": 2, "budget": 1e-05},
}
CONFIG_FORMS = {
    "document marks": f"%YAML 1.1\n---\n{POOLS}...\n---\n",
    "blank values": f"{POOLS}    max_in_flight:\nlisten:\ntimeouts:\nlog: {{level: ~}}\nmodels:\n  m:\n",
    "variables": POOLS
    + 'topology: {zone: "${UNSET:-a:b}", rack: "${EMPTY:-r}", region: "$${KEY} $5", hostname: "${TRICKY}"}',
    "anchors and merges": (
        "pools:\n"
        '  a: &a {discovery: [{type: static, endpoints: ["a:1"]}], max_in_flight: 1}\n'
        "  b: &b {<<: *a, max_in_flight: 2}\n"
        "  c: {<<: [*b, {expose_models: no}]}\n"
    ),
    "tags": f"{POOLS}retries: {{attempts: !!int 2}}\ntopology: {{rack: !!str 7, zone: !!binary ZXU=}}",
    "block scalars": f"{POOLS}admin:\n  key: |\n    secret\ntopology:\n  zone: >-\n    eu\n    west\n",
    "a tab in a value": f'{POOLS}topology: {{zone: "a\tb"}}',
    "JSON with escapes": json.dumps(AS_JSON),
    "JSON with tabs": json.dumps(AS_JSON, indent="\t", ensure_ascii=False),
}
CONFIGS = {
    "most keys": FULL_CONFIG,
    "utf-32": SMALL_CONFIG.encode("utf-32"),
    **saved_every_way(SMALL_CONFIG),
    **{name: text.encode() for name, text in CONFIG_FORMS.items()},
}

LINES = "# the fleet\n[::1]:8000\n\n  http://gpu-2:8000/v1/  # spare\n"
YAML_LIST = "- [::1]:8000\n- url: gpu-2:8000\n  name: two\n  labels: {site: zürich}\n"
LIST_FORMS = {
    "empty": "",
    "only comments": "\n# none\n// none\n",
    "an empty list": "[]",
    "an empty document": "---\n",
    "a null document": "--- ~\n",
    "quoted lines": "\"a:1\"\n'b:1'\n\tc:1\t\n",
    "repeated lines": "a:1\nhttp://a:1/\n",
    "lines commented out with slashes": "//http://a:1\n// b:1\nc:1\n",
    "files joined with their byte order marks": "\ufeffa:1\n\ufeffb:1\n",
    "YAML files joined with their byte order marks": "\ufeff- a:1\n\ufeff- b:1\n",
    "a directive and document marks": "%YAML 1.1\n---\n- a:1\n...\n",
    "an unquoted IPv6 url": "- url: [fe80::1%eth0]:8000\n- name: b\n  url: [::2]:8000/team\n",
    "YAML indented with tabs": '-\turl: a:1\n\tname: a\n\tlabels: {note: "x\ty"}\n',
    "a flow list": '["[::1]:8000", b:8000, b:8000,]',
    "JSON with tabs and escapes": '[\n\t"a:1",\n\t{"url": "http:\\/\\/b:1", "name": null, "labels": null}\n]',
    "JSON labels": '[{"url": "a:1", "labels": {"a": true, "b": 1.50, "c": null, "d": "\\u00e9"}}]',
    "a Markdown block": '```json\n// the fleet\n["a:1", "b:1"]\n```\n',
    "odd labels": "- {url: 'a:1', name: 007, labels: {a: no, b: 010, c: 12:30, d: =, 1: TRUE, e: }}",
    "a repeated label": "- url: a:1\n  labels: {zone: first, zone: second}\n",
    "variables are not expanded": "- {url: 'a:1', labels: {a: '${KEY}', b: '${'}}",
    "anchors and merges": "- &a {url: 'a:1', labels: {zone: z}}\n- {<<: *a, url: 'b:1'}\n- *a\n",
    "tags": "- !!str a:1\n- !!map {url: 'b:1', name: !!null }\n",
}
LISTS = {
    **{f"lines, {name}": content for name, content in saved_every_way(LINES).items()},
    **{f"YAML, {name}": content for name, content in saved_every_way(YAML_LIST).items()},
    **{name: text.encode() for name, text in LIST_FORMS.items()},
    "only a UTF-16 mark": b"\xff\xfe",
}

ENDPOINT_URLS = (
    "gpu-1:8000",
    " HTTP://GPU-1:08000/ ",
    "http://gpu",
    "https://gpu",
    "https://gpu:80",
    "http:8000",
    "vllm_1.llm.svc.:8000",
    "10.0.0.7:8000/v1/chat/completions",
    "[10.0.0.7]:8000",
    "[0:0::1]:8000",
    "http://[FE80:0::A%eth0]",
    "http://[fe80::1%25eth0]:8000",
    "http://bücher.example/é",
    "http://straße.example",
    "ｇｐｕ。example:8000",
    "https://llm.example/team/a/v1/",
    "http://gpu/apiv1",
    "http://gpu/v1/v1",
    "http://gpu//a//v1//",
    "http://gpu/a/../b/./c",
    "http://gpu/%41%2f%zz%",
    "http://gpu/a:b+c=d'e[f]\\g|h",
    "gpu:8000/http://other",
)
STORE_URLS = (
    "redis://valkey",
    " redis://Valkey_1.svc:07000/ ",
    "redis://bücher.example/015",
    "redis://[10.0.0.7]:7000",
    "redis://:p%2Fw@[::1]:7000/3",
    "redis://pw@valkey",
    "redis://me:@valkey",
    "redis://@valkey?",
    "rediss://m%65:p@w:d@valkey/",
    "redis://:p[a]s\\s, +\t%zz%ff℀é@valkey",
    "rediss://valkey?ssl_certfile=/a b/c+d%26.pem&ssl_keyfile=k=1;.pem&",
    "rediss://valkey?ssl_ca_certs=first&ssl_ca_certs=second",
    "redis+sentinel://:pw@one,two:5000/main/2",
    "redis+sentinel://[::1]:1,[::2],three:3/my%2Fmain/",
    "redis+sentinel://one/../1",
    "rediss+sentinel://one/main?sentinel_username=me&sentinel_password=a+b@c/d?e",
)
