global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Compose's DNS gives one address for each container of a service, so scaling needs no change here.
scrape_configs:
  - job_name: llmproxy
    # Without the admin key, a proxy that has client keys gives only their sums. Compose makes this file.
    authorization: {credentials_file: admin-key}
    dns_sd_configs:
      - {names: [proxy], type: A, port: 8080, refresh_interval: 5s}
  - job_name: vllm
    dns_sd_configs:
      - {names: [replica], type: A, port: 8080, refresh_interval: 5s}
