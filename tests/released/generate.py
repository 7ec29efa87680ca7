"""Records what a release offers and stores, into `fixtures/COMMIT/`. The tests here hold the product to it.

The fixtures are never edited by hand. To record a release, or more of one after adding a sample or a probe,
run this from the project's root, with the development tools installed and valkey-server on PATH:

    git worktree add ../llmproxy-704c500 704c500
    python -m tests.released.generate ../llmproxy-704c500 704c500

Each run changes the timestamps, random ids and chosen endpoints in `state.json` and `operations.json`, and
nothing else.
"""

import asyncio
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from tests.released.recorded import FIXTURES


def documented_members(checkout):
    """Reads the table of the public surface in the release's own docs."""
    table = (checkout / "docs/plugins.md").read_text("utf-8").partition("## The public surface")[2]
    rows = re.findall(r"^\| `(\w+)` \| (.*) \|$", table, re.MULTILINE)
    return {name: re.findall(r"`(\w+)", members) for name, members in rows}


async def record(checkout, scratch, folder):
    # These imports must wait until the checkout is first on the path.
    import llmproxy
    from tests.released import declarations, formats, operations, state, traffic

    def save(name, content):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")

    assert Path(llmproxy.__file__).is_relative_to(checkout), f"imported {llmproxy.__file__}"
    assert declarations.variable_names() <= set(declarations.VARIABLES)
    folder.mkdir(exist_ok=True)
    declared = declarations.survey(scratch)
    save("declarations", {**declared, "plugin_members": documented_members(checkout)})
    save("formats", formats.survey(scratch))
    save("traffic", await traffic.survey(scratch))
    save("state", await state.record(scratch))
    if "llmproxy usage" in declared["commands"]:  # The first release stored none of this.
        save("operations", await operations.record(scratch))


def main():
    checkout = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(checkout))
    os.chdir(checkout)  # `python -m llmproxy` runs the package in the working directory.
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(record(checkout, Path(scratch), FIXTURES / sys.argv[2]))


if __name__ == "__main__":
    main()
