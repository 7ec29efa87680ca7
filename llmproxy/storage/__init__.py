"""What outlives the process. It does not know what the records mean.

`Storage` has two homes: the data folder's database, and the store when there is one (`cluster.records`).
"""

from llmproxy.storage.contract import Listed, Storage, StorageError

__all__ = ["Listed", "Storage", "StorageError"]
