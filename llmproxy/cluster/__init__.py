"""All that replicas share, through a Valkey or Redis server that is called the store.

Every replica decides from its own memory. The store only carries changes between them and keeps a copy, so
its loss costs knowledge and never a request. `replica.Replica` puts the parts together.
"""
