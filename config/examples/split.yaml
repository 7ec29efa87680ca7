# yaml-language-server: $schema=../llmproxy.schema.json
# Two racks, each with one prefill server and two decode servers. docs/split.md says how to start them.
admin: {listen: 127.0.0.1:8081}
pools:
  llama:
    split: {connector: nixl, min_uncached: 2048}
    discovery:
      - type: static
        endpoints:
          - {url: "http://gpu-1:8000", labels: {llm-d.ai/role: prefill, topology.kubernetes.io/rack: a}}
          - {url: "http://gpu-2:8000", labels: {llm-d.ai/role: decode, topology.kubernetes.io/rack: a}}
          - {url: "http://gpu-3:8000", labels: {llm-d.ai/role: decode, topology.kubernetes.io/rack: a}}
          - {url: "http://gpu-4:8000", labels: {llm-d.ai/role: prefill, topology.kubernetes.io/rack: b}}
          - {url: "http://gpu-5:8000", labels: {llm-d.ai/role: decode, topology.kubernetes.io/rack: b}}
          - {url: "http://gpu-6:8000", labels: {llm-d.ai/role: decode, topology.kubernetes.io/rack: b}}
