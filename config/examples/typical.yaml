# yaml-language-server: $schema=../llmproxy.schema.json
# Two pools behind client keys, with a canary. Set TEAM_A_KEY, BATCH_KEY and VLLM_API_KEY first.
listen: 0.0.0.0:8080
admin: {listen: 127.0.0.1:8081}
auth:
  keys:
    - {name: team-a, key: "${TEAM_A_KEY}"}
    - {name: batch, key: "${BATCH_KEY}", max_criticality: sheddable, max_concurrent: 32}
pools:
  llama:
    api_key: ${VLLM_API_KEY}
    discovery:
      - {type: dns, name: vllm.internal, port: 8000}
  embeddings:
    discovery:
      - {type: static, endpoints: ["http://gpu-5:8000", "http://gpu-6:8000"]}
    max_in_flight: 64
    timeouts: {reply: 30s}
models:
  chat:
    pool: llama
    criticality: critical
    targets: [{name: llama-v1, weight: 90}, {name: llama-v2, weight: 10}]
