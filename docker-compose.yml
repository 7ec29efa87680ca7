# `docker compose up --build` starts the proxy and three simulated replicas.
# The profiles are monitoring, ha and vllm: see docs/deployment.md.
name: llmproxy

x-llmproxy: &llmproxy
  # No `image`: each service builds its own from one cache, and nothing of this name is ever pulled.
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('localhost:8080'); c.request('GET', '/health'); assert c.getresponse().status == 200"]
    interval: 5s
    timeout: 5s
    start_period: 20s

x-proxy: &proxy
  <<: *llmproxy
  environment:
    # The default is only fit for ports that are published on loopback.
    LLMPROXY_ADMIN_KEY: &admin-key ${LLMPROXY_ADMIN_KEY:-local-admin-key}
  # Longer than `timeouts.drain` (5m), so that open streams can finish.
  stop_grace_period: 330s

services:
  proxy:
    <<: *proxy
    command: [serve, --config, /etc/llmproxy/llmproxy.yaml, --admin, "0.0.0.0:8081"]
    volumes: ["./config/compose:/etc/llmproxy:ro", "data:/var/lib/llmproxy"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    depends_on: [replica]

  replica:
    <<: *llmproxy
    command: [sim, --host, 0.0.0.0, --port, "8080", --model, demo]
    deploy: {replicas: 3}

  vllm:
    profiles: [vllm]
    image: vllm/vllm-openai:${VLLM_VERSION:-latest}
    entrypoint: [vllm, serve]
    command: ["${VLLM_MODEL:-Qwen/Qwen2.5-0.5B-Instruct}", --host, 0.0.0.0, --port, "8080"]
    environment: [HF_TOKEN]
    # Under this name the proxy and Prometheus find it too. Requests go by the model that they name.
    networks: {default: {aliases: [replica]}}
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  ha-proxy:
    <<: *proxy
    profiles: [ha]
    command: [serve, --config, /etc/llmproxy/llmproxy.yaml, --state, "redis://valkey:6379"]
    # Each has a volume of its own.
    volumes: ["./config/compose:/etc/llmproxy:ro", /var/lib/llmproxy]
    # The name that Prometheus scrapes.
    networks: {default: {aliases: [proxy]}}
    deploy: {replicas: 2}
    depends_on: [replica, valkey]

  valkey:
    profiles: [ha]
    image: valkey/valkey:8-alpine
    command: [valkey-server, --bind, 0.0.0.0, --port, "6379", --protected-mode, "no", --save, ""]

  balancer:
    profiles: [ha]
    image: nginx:1.28-alpine
    entrypoint: [nginx]
    command: [-e, stderr, -c, /etc/llmproxy/nginx.conf, -g, "daemon off;"]
    volumes: ["./config/compose:/etc/llmproxy:ro"]
    ports: ["127.0.0.1:8090:8080"]
    stop_grace_period: 330s
    depends_on: [ha-proxy]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./config/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./config/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    configs: [{source: admin-key, target: /etc/prometheus/admin-key}]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
    volumes:
      - ./config/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./config/grafana/dashboards:/var/lib/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

configs:
  admin-key:
    content: *admin-key

volumes:
  data:
  models:
