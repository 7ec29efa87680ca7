apiVersion: v2
name: llmproxy
description: A cache- and load-aware HTTP gateway for vLLM servers
type: application
version: 0.1.0
appVersion: "0.1.0"
