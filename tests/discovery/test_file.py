import json
import os

import pytest

from llmproxy.discovery.file import MAX_BYTES, FileDiscovery

LINES = "[::1]:8000\r\n\r\n# café\r\n  http://b:8000/v1/  # spare\r\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "backends"


def check(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return FileDiscovery(path).check()


@pytest.mark.parametrize(
    "content",
    [
        *(
            LINES.encode(each)
            for each in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        LINES.replace("\r\n", "\r"),
        "# fleet\n---\n- [::1]:8000\n- url: b:8000\n",
        '[\n\t"[::1]:8000",\n\t{"url": "http:\\/\\/b:8000", "name": null}\n]',
        "---\n- [::1]:8000\n- b:8000\n---\n",
        '["[::1]:8000", b:8000, b:8000]',
        '```json\n// the fleet\n["[::1]:8000", "b:8000"]\n```',
    ],
)
def test_reads_each_format(path, content):
    assert [spec.url for spec in check(path, content)] == ["http://[::1]:8000", "http://b:8000"]


@pytest.mark.parametrize("content", ["", "\n# none\n", "[]", "---\n", b"\xff\xfe"])
def test_reads_an_empty_list(path, content):
    assert check(path, content) == ()


def test_labels_keep_their_spelling_and_can_be_shared(path):
    specs = check(path, "- &a {url: 'a:1', labels: {zone: no, rack: 010}}\n- {<<: *a, url: 'b:1'}")
    assert [spec.labels for spec in specs] == [{"zone": "no", "rack": "010"}] * 2


def test_an_emoji_that_json_has_escaped_is_one_character(path):
    [spec] = check(path, json.dumps([{"url": "a:1", "labels": {"team": "😀"}}]))
    assert spec.labels == {"team": "😀"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:1\n\noops\n", "line 3: 'oops' is not an endpoint's URL: add the port"),
        ("- a:1\n- ulr: b:1\n", "line 2: unknown key 'ulr'"),
        ("- name: a\n", "line 1: the endpoint has no url"),
        ("- url: a:1\n  url: b:1\n", "line 2: 'url' is given twice"),
        ("endpoints:\n- a:1\n", "line 1: the file is not a list"),
        ('["a:1",\n"me:hunter2@b', "line 2: not valid YAML or JSON"),
        ("- http://me:hunter2@b:1", "line 1: the URL has credentials"),
        ("- a:1\n- b\x01:1", "line 2: there is a control character"),
        ("- !!int x", "line 1: "),
        ("- a:1\n- *hunter2", "line 2: not valid YAML or JSON"),
        ("- a:1\n---\n- b:1", "line 3: the file has several YAML documents"),
        (b"a:1\nb\xe9:1", "line 2: this is not UTF-8"),
        (b"\0" * 64, "line 1: this is not UTF-8"),
        pytest.param("[" * 2000, "nested too deeply", id="deep"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_errors_name_the_file_the_line_and_the_fix(path, content, message):
    with pytest.raises(ValueError) as caught:
        check(path, content)
    assert str(path) in str(caught.value) and message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_does_not_wait_on_a_pipe(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        FileDiscovery(path).check()


async def test_follows_creation_edits_renames_and_emptying(path, follow):
    follower = follow(FileDiscovery(path, refresh=0.01))
    await follower.fails("does not exist")
    path.write_text("a:1")
    await follower.sees("a:1")
    path.write_text("a:1\nb:1")
    await follower.sees("a:1", "b:1")
    path.with_suffix(".new").write_text("c:1")
    path.with_suffix(".new").rename(path)
    await follower.sees("c:1")
    path.write_text("")
    await follower.sees()


async def test_follows_config_map_swaps_and_survives_a_broken_one(tmp_path, path, follow):
    def swap(version, content):
        (tmp_path / version).mkdir()
        (tmp_path / version / path.name).write_text(content)
        os.utime(tmp_path / version / path.name, (1, 1))
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    path.symlink_to(f"..data/{path.name}")
    follower = follow(FileDiscovery(path, refresh=0.01))
    for host in "abc":
        swap(host, f"- {host}:1")
        await follower.sees(f"{host}:1")
    swap("broken", "- d:1\n- {")
    await follower.fails("line 2")
    assert follower.names == ["c:1"]
    swap("mended", "- c:1")
    await follower.recovers()
