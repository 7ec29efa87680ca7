import json

import pytest

from llmproxy.config.document import parse_document
from llmproxy.config.errors import ConfigError

ENVIRON = {"A": "a", "EMPTY": "", "TRICKY": "x: [y # ${A}"}


def parse(content):
    return parse_document(content if isinstance(content, bytes) else content.encode(), ENVIRON)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${A}", "a"),
        ("<${A}-${A}>", "<a-a>"),
        ("${A:-other}", "a"),
        ("${UNSET:-http://h:1}", "http://h:1"),
        ("${EMPTY:-other}", "other"),
        ("${UNSET:-}", ""),
        ("$${A}", "${A}"),
        ("$A costs $$5", "$A costs $$5"),
        ("${TRICKY}", "x: [y # ${A}"),
    ],
)
def test_variables_expand_once_and_after_parsing(written, meant):
    assert parse(f'# ${{UNSET}}\nk: [{{v: "{written}"}}]') == {"k": [{"v": meant}]}


@pytest.mark.parametrize("text", ["0123", "no", "1.10", "2026-01-02", "12:30", "="])
def test_scalars_stay_as_they_were_written(text):
    assert parse(f"k: {text}") == {"k": text}


def test_a_merged_key_may_be_overridden():
    merged = parse("a: &a {x: 1}\ndeep: {down: &b {<<: *a, x: 2}}\nc: {<<: *b}")
    assert merged["deep"]["down"] == merged["c"] == {"x": "2"}


YAML, MEANT = "models:\n  é😀:\n    pool: p\n", {"models": {"é😀": {"pool": "p"}}}
SAVED = {
    "BOM and CRLF": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": YAML.encode("utf-16"),
    "UTF-16 with no mark": YAML.encode("utf-16-le"),
    "no-break spaces": YAML.replace(" ", "\xa0").encode(),
    "a Latin-1 comment": b"# caf\xe9\n" + YAML.encode(),
    "document marks": f"---\n{YAML}---\n".encode(),
    "JSON with escapes": json.dumps(MEANT).encode(),
    "JSON with tabs and a BOM": json.dumps(MEANT, indent="\t", ensure_ascii=False).encode("utf-8-sig"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(content):
    assert parse(content) == MEANT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: {b: ['${UNSET}']}", r"a\.b\[0\]: the variable UNSET is not set"),
        ("a: ${1}", "starts no variable"),
        ("a: ${A:-${B}}", "not nested"),
        ("a: 1\nb: 2\na: 3", "line 3: 'a' is given twice"),
        ("a:\n\tb: 1", "line 2, column 1: .*indent with spaces"),
        ("a: {key: ${A}}", "quote values"),
        ("- http://gpu-1:8000", "--backends-file"),
        ("a: 1\n---\nb: 2", "several YAML documents"),
        ("a: &a [*a]", "refers to itself"),
        ("a: 1\nb: \x01", "line 2: there is a control character"),
        (b"zone: z\xfcrich", "zone: .*save the file as UTF-8"),
        ('a: "\\ud800"', "not text"),
        ('a: "\\UFFFFFFFF"', "an escape names no character"),
        ('a: "\\U100F0600"', "an escape names no character"),
        ("!!map A", "not valid YAML"),
        ("a: !!map [{b: 1}]", "not valid YAML"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_errors(content, message):
    with pytest.raises(ConfigError, match=message):
        parse(content)


def test_aliases_cannot_stand_for_a_huge_document():
    levels = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(9))
    with pytest.raises(ConfigError, match="fewer aliases"):
        parse("a0: &a0 []\n" + levels)
