# yaml-language-server: $schema=../llmproxy.schema.json
# The scorers and weights of llm-d's default scheduler.
pools:
  default:
    discovery:
      - {type: static, endpoints: ["http://gpu-1:8000", "http://gpu-2:8000"]}
    scheduler:
      scorers:
        - {type: prefix-cache, weight: 3}
        - {type: queue-depth, weight: 2}
        - {type: kv-cache, weight: 2}
