"""The one error that the Kubernetes client raises."""


class KubernetesError(Exception):
    """A failed call to Kubernetes. Its text names the cause and holds no secret.

    `status` is the API's HTTP status, if it gave one, and `retry_after` the seconds that it asked us to wait.
    """

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
