import asyncio
import time

import pytest

from llmproxy.discovery.kubernetes import KubernetesDiscovery
from llmproxy.fleet.topology import TopologyExtractor
from llmproxy.kubernetes import api, reflector
from tests.support.kubernetes_mock import mock_kubernetes, pod, write_kubeconfig
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(reflector, "MIN_BACKOFF", 0.01)
    monkeypatch.setattr(reflector, "PAGE_SIZE", 2)


@pytest.fixture
async def mock():
    async with mock_kubernetes() as mock:
        mock.pods = [pod("a"), pod("b")]
        yield mock


@pytest.fixture
def start(mock, follow, tmp_path):
    config = write_kubeconfig(tmp_path / "config", mock.url, mock.ca, {"tokenFile": "token"}, "llm")
    (tmp_path / "token").write_text(mock.token)
    return lambda **keys: follow(KubernetesDiscovery(selector="app=vllm", kubeconfig=config, **keys))


async def test_only_ready_pods_with_an_address_that_are_staying(mock, start):
    leaving = pod("leaving")
    leaving["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    mock.pods += [leaving, pod("unready", ready=False), pod("no-ip", ip=None), {"metadata": {"name": "new"}}]
    mock.pods += [pod("six", "fd00::1")]
    follower = start(scheme="https")
    assert (await follower.sees("a", "b", "six"))["six"].url == "https://[fd00::1]:8000"
    assert len(follower.sets) == 1, "no page may be reported alone"
    await eventually(lambda: mock.watches)
    assert {(each.path, each.query["labelSelector"]) for each in mock.requests} == {
        ("/api/v1/namespaces/llm/pods", "app=vllm")
    }


async def test_every_rank_has_the_labels_and_the_hostname(mock, start):
    mock.pods = [pod("a", labels={"zone": "z"}, hostname="own", nodeName="node"), pod("b", nodeName="node")]
    specs = await start(ports=[81, 82]).sees("a-rank-0", "a-rank-1", "b-rank-0", "b-rank-1")
    seen = [(spec.port, spec.hostname, spec.labels.get("zone")) for spec in specs.values()]
    assert seen == [(81, "own", "z"), (82, "own", "z"), (81, "node", None), (82, "node", None)]


async def test_pods_of_a_stateful_set_can_count_as_their_node(mock, start):
    mock.pods = [pod(name, hostname=name, nodeName="node") for name in ("vllm-0", "vllm-1")]
    specs = await start(hostname="node").sees("vllm-0", "vllm-1")
    assert [TopologyExtractor().extract(spec) for spec in specs.values()] == [{"hostname": "node"}] * 2


async def test_follows_events_of_any_size_and_reports_only_changes(mock, start):
    follower = start()
    await follower.sees("a", "b")
    mock.send("MODIFIED", pod("a", priority=1))
    mock.send("ADDED", pod("big", padding="x" * 2 * 2**20))
    await follower.sees("a", "b", "big")
    assert len(follower.sets) == 2
    mock.send("DELETED", pod("a"))
    mock.send("MODIFIED", pod("b", "10.0.0.9"))
    mock.send("MODIFIED", pod("big", ready=False))
    assert (await follower.sees("b"))["b"].host == "10.0.0.9"


async def test_resumes_from_a_bookmark_with_a_rotated_token(mock, start, tmp_path):
    follower = start()
    await eventually(lambda: mock.watches)
    mock.token = "second"
    (tmp_path / "token").write_text("second")
    mock.send("BOOKMARK", {})
    mock.end_watch()
    mock.send("ADDED", pod("c"))
    await follower.sees("a", "b", "c")
    assert (mock.watches[-1]["resourceVersion"], mock.watches[-1]["allowWatchBookmarks"]) == ("2", "true")
    assert len(mock.lists) == 1 and not follower.failures


def gone_on_resume(mock):
    mock.refuse = lambda query: 410 if query.get("resourceVersion") == "1" else None
    mock.version += 1
    mock.end_watch()


@pytest.mark.parametrize(
    ("fault", "reported"),
    [
        pytest.param(gone_on_resume, False, id="410 status"),
        pytest.param(lambda mock: mock.send("ERROR", {"code": 410}), False, id="410 event"),
        pytest.param(lambda mock: mock.send("ERROR", {"code": 500}), True, id="500 event"),
        pytest.param(lambda mock: mock.end_watch(cut=True), True, id="cut"),
        pytest.param(lambda mock: (mock.send_bytes(b'{"type":'), mock.end_watch()), True, id="half a line"),
        pytest.param(lambda mock: mock.send_bytes(b'{"type": "ADDED"}\n'), True, id="malformed"),
    ],
)
async def test_a_pod_deleted_in_a_gap_is_found_by_a_fresh_list(mock, start, fault, reported):
    follower = start()
    await eventually(lambda: mock.watches)
    mock.pods = [pod("b")]
    fault(mock)
    await follower.sees("b")
    assert bool(follower.failures) == reported


async def test_a_silent_watch_is_given_up(mock, start, monkeypatch):
    monkeypatch.setattr(api, "WATCH_SECONDS", 0)
    monkeypatch.setattr(api, "WATCH_GRACE", 0.3)
    follower = start()
    await follower.sees("a", "b")
    mock.pods = [pod("b")]
    await follower.sees("b")
    assert "silent" in follower.failures[0]


async def test_an_expired_page_starts_the_list_again(mock, start):
    mock.pods.append(pod("c"))
    mock.refuse = lambda query: 410 if len(mock.requests) == 2 else None
    follower = start()
    await follower.sees("a", "b", "c")
    assert [query.get("continue") for query in mock.lists] == [None, "2", None, "2"]


async def test_an_outage_keeps_the_set_and_recovery_repeats_it(mock, start):
    follower = start()
    await eventually(lambda: mock.watches)
    mock.refuse = lambda query: 503
    mock.end_watch()
    await follower.fails("503")
    mock.refuse = lambda query: None
    await follower.recovers()
    assert follower.sets == [follower.sets[0]] * 2


@pytest.mark.parametrize("as_event", [False, True], ids=["status", "event"])
async def test_a_throttled_watch_waits_as_told_and_goes_on_with_no_list(mock, start, monkeypatch, as_event):
    monkeypatch.setattr(api, "MAX_RETRY_WAIT", 0)
    follower = start()
    await eventually(lambda: mock.watches)
    throttled_at = time.monotonic()
    if as_event:
        mock.send("ERROR", {"code": 429, "details": {"retryAfterSeconds": 1}})
    else:
        mock.refuse, mock.retry_after = lambda query: 429 if len(mock.watches) == 2 else None, "1"
        mock.end_watch()
    await eventually(lambda: follower.failures)
    await follower.recovers()
    assert time.monotonic() - throttled_at >= 0.99
    mock.send("ADDED", pod("c"))
    await follower.sees("a", "b", "c")
    assert "overloaded" in follower.failures[0]
    assert len(mock.lists) == 1


async def test_backs_off_when_only_listing_is_allowed(mock, start, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def record(seconds):
        if asyncio.current_task() is follower.task and seconds:
            pauses.append(seconds)
        await sleep(0 if asyncio.current_task() is follower.task else seconds)

    monkeypatch.setattr(asyncio, "sleep", record)
    mock.refuse = lambda query: 403 if "watch" in query else None
    follower = start()
    await eventually(lambda: len(pauses) > 13)
    assert pauses[0] <= reflector.MIN_BACKOFF
    assert reflector.MAX_BACKOFF / 2 <= pauses[13] <= reflector.MAX_BACKOFF
    assert "RBAC" in follower.failures[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"selector": " "}, "every pod"),
        ({"selector": "app: vllm"}, "kubectl -l"),
        ({"namespace": "a/b"}, "not a namespace"),
        ({"ports": []}, "each of a pod's ports once"),
        ({"ports": [1, 1]}, "each of a pod's ports once"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(ValueError, match=message):
        KubernetesDiscovery(**{"selector": "app=vllm"} | keys)


@pytest.mark.xdist_group("kubernetes")
async def test_the_lives_of_pods_on_a_real_server(cluster, follow, monkeypatch):
    monkeypatch.setattr(api, "WATCH_SECONDS", 1)
    namespace = cluster.namespace()
    for name in "abc":
        namespace.add_pod(name, nodeName="node")
    namespace.add_pod("other", labels={"app": "other"})
    follower = follow(KubernetesDiscovery(selector="app=vllm", kubeconfig=namespace.kubeconfig))
    assert (await follower.sees("a", "b", "c"))["a"].hostname == "node"
    namespace.add_pod("d", "fd00::1", hostname="own")
    spec = (await follower.sees("a", "b", "c", "d"))["d"]
    assert (spec.url, spec.hostname) == ("http://[fd00::1]:8000", "own")
    namespace.set_ready("a", False)
    await follower.sees("b", "c", "d")
    namespace.delete_pod("b", grace=300)
    await follower.sees("c", "d")
    cluster.request("PATCH", f"{namespace.pods}/c", {"metadata": {"labels": {"app": "other"}}})
    await follower.sees("d")
    namespace.delete_pod("d")
    await follower.sees()
    namespace.set_ready("a", True)
    await follower.sees("a")
    assert not follower.failures


@pytest.mark.xdist_group("kubernetes")
async def test_a_real_server_explains_a_missing_role_and_a_bad_selector(cluster, follow):
    config = cluster.namespace().kubeconfig
    elsewhere = follow(KubernetesDiscovery(namespace="default", selector="app=vllm", kubeconfig=config))
    await elsewhere.fails('cannot list resource "pods"')
    await follow(KubernetesDiscovery(selector="app in vllm", kubeconfig=config)).fails("unable to parse")
