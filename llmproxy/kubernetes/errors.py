"""The one error that the Kubernetes client raises."""


class KubernetesError(Exception):
    """Its text names the cause and holds no secret. `status` is the API's HTTP status, if it gave one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
