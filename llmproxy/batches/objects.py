"""Files and jobs as OpenAI's and Anthropic's SDKs read them."""

from datetime import UTC, datetime

from llmproxy.batches.records import File, Job

_STATUSES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


def file_object(file: File) -> dict[str, object]:
    size = sum(extent.size for extent in file.extents)
    return {**file.model_dump(exclude={"extents"}), "object": "file", "bytes": size, "status": "processed"}


def job_object(job: Job) -> dict[str, object]:
    return _message_batch(job) if job.is_anthropic else _batch(job)


def _batch(job: Job) -> dict[str, object]:
    inputs, cached, outputs, reasoning = job.tokens
    completed = job.counts.get("succeeded", 0)
    shown = {"id", "endpoint", "input_file_id", "completion_window", "metadata", "created_at", "expires_at"}
    problems = [{**problem.model_dump(), "param": None} for problem in job.problems]
    return {
        **job.model_dump(include=shown),
        **{f"{status}_at": job.reached.get(status) for status in _STATUSES},
        "object": "batch",
        "status": job.status,
        "errors": {"object": "list", "data": problems} if problems else None,
        "output_file_id": job.file_id("output") if job.has_ended and job.output else None,
        "error_file_id": job.file_id("error") if job.has_ended and job.errors else None,
        "request_counts": {
            "total": job.total,
            "completed": completed,
            "failed": sum(job.counts.values()) - completed,
        },
        "usage": {
            "input_tokens": inputs,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": outputs,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": inputs + outputs,
        },
    }


def _message_batch(job: Job) -> dict[str, object]:
    """As at Anthropic, every request counts as processing until the whole batch has ended."""
    counts = {"processing": 0, "succeeded": 0, "errored": 0, "canceled": 0, "expired": 0}
    counts |= job.counts if job.has_ended else {"processing": job.total}
    running = "canceling" if job.status == "cancelling" else "in_progress"
    return {
        "id": job.id,
        "type": "message_batch",
        "processing_status": "ended" if job.has_ended else running,
        "request_counts": counts,
        "created_at": _moment(job.created_at),
        "expires_at": _moment(job.expires_at),
        "ended_at": _moment(job.reached[job.status]) if job.has_ended else None,
        "cancel_initiated_at": _moment(job.reached.get("cancelling")),
        "archived_at": None,
        # The SDK resolves this against its base URL, which only the client knows for sure.
        "results_url": f"/v1/messages/batches/{job.id}/results" if job.has_ended else None,
    }


def _moment(seconds: int | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if seconds else None
