"""What `llmproxy doctor` can tell of adapters from one look at each server."""

from tests.admin.conftest import llmproxy  # noqa: F401
from tests.cli.test_doctor import doctor  # noqa: F401
from tests.gateway.test_adapters import listing
from tests.support.proxy import pool_of


async def test_it_names_an_adapter_that_differs_or_is_missing(backend, doctor):  # noqa: F811
    roots = {"a": "/v1", "b": "/v1", "c": "/v2", "d": None}
    fleet = [await backend(name, models=listing(root)) for name, root in roots.items()]
    fleet[0].models.append({"id": "rare", "parent": "m", "root": "/rare"})
    report = await doctor(pool=pool_of(*fleet))
    assert report.on("endpoint b").startswith("ok")
    assert report.on("endpoint c").startswith("warning: It serves the adapter 'policy' from '/v2'")
    assert report.on("endpoint d").startswith("warning: It lacks the adapter 'policy', which others have.")
