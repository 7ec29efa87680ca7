groups:
  - name: llmproxy
    rules:
      - alert: LLMProxyDown
        # A stopped container leaves DNS, and then there is no `up` to be 0.
        expr: up{job="llmproxy"} == 0 or absent(up{job="llmproxy"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A proxy cannot be scraped.
      - alert: LLMProxyNoReadyEndpoint
        # A pool that scales from zero is empty on purpose, unless it failed to wake.
        expr: llmproxy_ready_endpoints == 0 unless on (instance, pool) llmproxy_pool_phase{phase!~"awake|unready"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The pool {{ $labels.pool }} has no ready endpoint.
      - alert: LLMProxyServerErrors
        expr: >-
          sum by (pool) (rate(llmproxy_requests_total{status=~"5.."}[5m]))
          / sum by (pool) (rate(llmproxy_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.pool }} end in a 5xx."
      - alert: LLMProxyEndpointMisconfigured
        expr: llmproxy_endpoint_misconfigured == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} has the wrong key or path. `llmproxy status` says which."
      - alert: LLMProxyEndpointEjected
        expr: llmproxy_endpoint_state{state="ejected"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} of the pool {{ $labels.pool }} stays ejected."
      - alert: LLMProxyShedding
        expr: sum by (pool) (rate(llmproxy_errors_total{code=~"shed|queue_full|queue_timeout"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.pool }} turns requests away for lack of room.
      - alert: LLMProxySlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(llmproxy_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 time to first token of {{ $labels.model }} is {{ $value | humanizeDuration }}.
      - alert: LLMProxyDiscoveryFailing
        expr: rate(llmproxy_discovery_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Discovery of the pool {{ $labels.pool }} fails, so it keeps its last good endpoints.
      - alert: LLMProxyPluginFailing
        expr: rate(llmproxy_plugin_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The plugin {{ $labels.plugin }} raises exceptions; see the proxy's log.
      - alert: LLMProxyConfigRejected
        expr: llmproxy_config_rejected == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected a new config, so its old keys still work; see `llmproxy status`."
      - alert: LLMProxyEventLoopLag
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(llmproxy_event_loop_lag_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU; give it a whole core, or add a replica."
