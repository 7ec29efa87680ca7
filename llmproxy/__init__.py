"""A cache- and load-aware HTTP gateway for vLLM servers.

The only public Python module is `llmproxy.plugins`. Every other one may change in any release.
"""

__version__ = "0.2.0"
