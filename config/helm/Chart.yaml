apiVersion: v2
name: llmproxy
description: A cache- and load-aware HTTP gateway for vLLM servers
type: application
version: 0.2.0
appVersion: "0.2.0"
