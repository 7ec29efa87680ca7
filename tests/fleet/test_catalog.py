import pytest

from llmproxy.config.schema import ModelConfig
from llmproxy.fleet.catalog import UNLISTED, Catalog
from llmproxy.fleet.topology import TopologyExtractor
from tests.support.fleet import make_pool

SPLIT = {
    "targets": [{"name": "v1", "weight": 30}, {"name": "off", "weight": 0}, {"name": "v2", "weight": 70}]
}


def pool(name, models, **config):
    return make_pool(None, name=name, models=models, **config)


def catalog(*pools, **models):
    return Catalog({name: ModelConfig(**keys) for name, keys in models.items()}, {p.name: p for p in pools})


def route(catalog, name, **draw):
    found = catalog.resolve(name, **draw)
    return found and f"{found.pool.name}/{found.target}"


def test_a_listed_name_goes_to_the_first_pool_that_lists_and_exposes_it():
    models = catalog(
        pool("hidden", "xh", expose_models=False), pool("p", "y"), pool("q", "xy"), pool("r", "x")
    )
    assert [route(models, name) for name in "xyhz"] == ["q/x", "p/y", None, None]
    assert list(models.entries(None)) == ["y", "x"]


def test_a_configured_name_wins_over_a_listed_one():
    models = catalog(
        pool("p", "x"), pool("q", "y"), x={"criticality": "critical", "targets": [{"name": "y"}]}
    )
    assert route(models, "x") == "q/y"
    assert (models.resolve("x").criticality, models.resolve("y").criticality) == ("critical", "standard")


def test_a_configured_name_reaches_a_hidden_pool_and_so_do_its_aliases():
    models = catalog(pool("p", "x"), pool("q", "x", expose_models=False), x={"pool": "q", "aliases": ["ex"]})
    assert route(models, "x") == route(models, "ex") == "q/x"
    assert models.entries(None)["ex"]["id"] == "ex"
    assert list(models.entries({"ex"})) == ["ex"]


def test_a_pool_whose_list_cannot_be_read_takes_what_no_other_lists():
    models = catalog(pool("p", "x"), pool("keyed", None), pool("q", "y"), chat={"targets": [{"name": "z"}]})
    assert [route(models, name) for name in ("y", "z", "chat")] == ["q/y", "keyed/z", "keyed/z"]
    assert models.resolve("z").label == UNLISTED


def test_a_request_with_no_model_is_routed_only_when_there_is_one_pool():
    assert route(catalog(pool("p", "xy")), "") == "p/"
    two = catalog(pool("p", "x"), pool("q", "y"))
    assert route(two, "") is None and two.not_found("", None).status == 400


def test_models_of_an_emptied_or_unheard_pool_are_down_and_not_unknown():
    emptied = pool("p", "x")
    emptied.set_members([], TopologyExtractor())
    assert route(catalog(emptied), "x") == "p/x"
    assert route(catalog(make_pool(name="new")), "x") == "new/x"


@pytest.mark.parametrize(("draw", "expected"), [(0, "v1"), (0.29, "v1"), (0.3, "v2"), (0.999999, "v2")])
def test_the_draw_takes_the_first_target_whose_running_total_exceeds_it(draw, expected):
    assert catalog(pool("p", "x"), chat=SPLIT).resolve("chat", draw=draw).target == expected


def test_targets_without_weights_are_equal_and_may_name_their_pools():
    chat = {"pool": "q", "targets": [{"name": "x", "pool": "p"}, {"name": "x"}]}
    models = catalog(pool("p", "x"), pool("q", "x"), chat=chat)
    assert [route(models, "chat", draw=draw) for draw in (0.49, 0.5)] == ["p/x", "q/x"]


def test_a_session_keeps_its_target_until_that_weighs_0():
    models = catalog(pool("p", "x"), chat=SPLIT)
    assert route(models, "chat", drawn="p/v2", draw=0) == "p/v2"
    assert route(models, "chat", drawn="p/off", draw=0) == "p/v1"
    assert route(models, "chat", drawn="p/off", draw=0, bound=True) == "p/off"


def test_the_404_names_the_known_models_that_the_key_may_use_up_to_a_bound():
    models = catalog(pool("p", [f"m{number}" for number in range(60)]))
    refusal = models.not_found("nope", None)
    assert refusal.status == 404 and refusal.message.endswith("m48, m49 and 10 more.")
    assert models.not_found("nope", {"m7"}).message == "The model 'nope' does not exist. Known models: m7."
