# yaml-language-server: $schema=../llmproxy.schema.json
# What `scheduler: gateway` stands for, with every threshold in view: the decision trees of the
# Gateway API Inference Extension's scheduler of April 2025.
pools:
  default:
    discovery:
      - {type: static, endpoints: ["http://gpu-1:8000", "http://gpu-2:8000"]}
    scheduler:
      filters:
        - type: branch
          when: {type: criticality, among: [critical]}
          then:
            - &low-latency
              type: branch
              when: {type: low-queue, threshold: 128}
              then: [&lora {type: lora-affinity, threshold: 0.999}, least-queue, least-kv-cache]
              otherwise: [least-queue, *lora, least-kv-cache]
          otherwise:
            - type: branch
              when: {type: has-capacity, queue_threshold: 5, kv_threshold: 0.8}
              then: [*low-latency]
              otherwise: [shed]
      scorers:
        - {type: session-affinity, leave_saturated: false}
models:
  # These trees shed every request that is not critical once no endpoint has capacity.
  llama: {criticality: critical}
