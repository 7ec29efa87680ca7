"""The dashboard in everyday use."""

import asyncio
import re

from aiohttp import web
from playwright.async_api import expect

from llmproxy.admin import history
from llmproxy.telemetry.records import RECENT_REQUESTS
from tests.admin.browser.looking import MARKUP, PHONE, cut_off, next_poll, row
from tests.batches.jobs import User, answering, lines
from tests.resume.conftest import sim as sim
from tests.support.backend import answer, vllm_metrics
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, key, using


async def test_the_first_screen_gives_health_load_the_slow_server_and_problems(with_admin, backend, page):
    async def slowly(received):
        await asyncio.sleep(0.8)
        await answer(received)

    quick = await backend("quick", metrics=vllm_metrics(running=7))
    slow = await backend("laggard", script=slowly, metrics=vllm_metrics(running=5))
    running = await with_admin(quick, slow, pool={"scheduler": "round-robin"})
    await page.goto(running.admin_url)
    await expect(page.locator("#health")).to_contain_text("Healthy2 of 2 endpoints ready")
    await expect(page.locator("#load")).to_contain_text("12 requestsnone waits")
    await expect(page.locator("#slowest")).to_contain_text("Not known")
    await expect(page.locator("#problems")).to_have_text("ProblemsNone.")

    await asyncio.gather(*(running.chat(stream=True) for _ in range(12)))
    await expect(page.locator("#slowest")).to_contain_text("laggardslow")
    await expect(page.locator("#problems li")).to_contain_text(["laggardIt is slow"])
    await expect(page).to_have_title("Needs attention · llmproxy")

    await quick.stop()
    await expect(page.locator("#health")).to_contain_text("Degraded1 of 2 endpoints ready")
    await expect(page.locator("#problems li").first).to_contain_text("quickIt is down")
    await page.set_viewport_size(PHONE)
    for place in ("#health", "#load", "#slowest", "#problems li:first-child"):
        await expect(page.locator(place)).to_be_in_viewport(ratio=1)
    await slow.stop()
    await expect(page.locator("#health")).to_contain_text("Down")


async def test_a_batch_job_shows_its_progress(with_admin, backend, page):
    running = await with_admin(await backend(script=answering(3)))
    batch = await User(running).submit(lines(5))
    await page.goto(running.admin_url)
    await expect(row(page, batch.id)).to_contain_text("3 of 5")


async def test_a_batch_job_says_why_it_is_paused(with_admin, backend, page):
    running = await with_admin(await backend())
    await running.admin.post("/api/drain?endpoint=a")
    batch = await User(running).submit(lines(2))
    await page.goto(running.admin_url)
    await expect(row(page, batch.id)).to_contain_text("Paused: no server has its model now")


async def test_a_misconfigured_server_is_named_with_its_problem(with_admin, backend, page):
    running = await with_admin(await backend("sound"), await backend("locked", api_key="other"))

    async def reported():
        listed = await (await running.admin.get("/api/endpoints")).json()
        return next(each["problems"] for each in listed["endpoints"] if each["name"] == "locked")

    (problem,) = await eventually(reported)
    await page.goto(running.admin_url)
    await expect(page.locator("#health")).to_contain_text("Degraded1 of 2 endpoints ready")
    await expect(page.locator("#problems li")).to_have_text([f"locked{problem}"])
    await expect(row(page, "locked").locator(".pill")).to_have_text(["misconfigured"])
    await page.locator("#problems").get_by_role("button", name="locked").click()
    await expect(page.locator(".details")).to_contain_text(problem)


async def test_a_failure_outlasts_good_traffic_with_its_whole_message(with_admin, backend, page):
    model = "meta-llama/" + "Llama" * 12
    message = "The prompt is too long. " * 12 + MARKUP + "x" * 120

    async def refuses_long_prompts(received):
        await (
            received.reply({"error": {"message": message}}, 400)
            if b"long" in received.body
            else answer(received)
        )

    running = await with_admin(await backend(script=refuses_long_prompts, models=["m", model]))
    reply = await running.chat("long", model=model)
    for _ in range(RECENT_REQUESTS // 50):
        await asyncio.gather(*(running.chat() for _ in range(50)))
    await page.goto(running.admin_url)
    await expect(page.locator("#failures .name")).to_have_text(model)
    await expect(page.locator("#failures .message")).to_have_text(message)
    await page.locator("button.failure").click()
    await expect(page.locator("#failures .breakdown")).to_contain_text(reply.headers["X-Request-Id"])
    assert await cut_off(page) == []
    await page.set_viewport_size(PHONE)
    assert await cut_off(page) == []


async def test_a_double_press_drains_once_and_a_drained_server_is_seen_to_die(with_admin, backend, page):
    a, b, c = [await backend(name) for name in "abc"]
    running, posts = await with_admin(a, b, c), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    await page.goto(running.admin_url)

    # The second press comes once the button says Restore, as a person's does on a quick network.
    await page.get_by_label("drain a").hover()
    await page.mouse.down()
    await page.mouse.up()
    await expect(page.get_by_label("restore a")).to_be_enabled()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    # A key's presses are not counted as clicks are, so only the button's pause can stop the second.
    await page.get_by_label("drain b").focus()
    await page.keyboard.press("Enter")
    await page.keyboard.down("Enter")
    await expect(page.get_by_label("restore b")).to_be_enabled()
    await page.keyboard.down("Enter")  # The key is still held, so this is a repeat.
    await page.keyboard.up("Enter")
    await next_poll(page)
    await expect(page.get_by_label("restore b")).to_be_focused()
    assert [url.rpartition("/")[2] for url in posts] == [
        f"drain?pool=default&endpoint={each}&unless_last=1" for each in "ab"
    ]
    await expect(page.locator("#health")).to_contain_text("Healthy1 of 3 endpoints ready · 2 drained")

    await a.stop()
    await expect(row(page, "a").locator(".pill")).to_have_text(["drained", "down"])
    await expect(page.locator("#problems li")).to_contain_text(["aIt is drained. It is down"])
    await expect(row(page, "b").locator(".pill")).to_have_text(["drained"])

    async with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.dismiss())
        await page.get_by_label("drain c").click()
    assert "No other endpoint of default can serve" in (await asked.value).message
    assert running.endpoint("c").state == "ready"


async def test_a_list_that_holds_still_says_so(with_admin, backend, page):
    async def hangs_on_demand(received):
        await (received.hang() if b"hang" in received.body else answer(received))

    running = await with_admin(await backend(script=hangs_on_demand))
    hanging = asyncio.create_task(running.chat("hang", headers={"X-Request-Id": "hanging"}))
    await running.chat(headers={"X-Request-Id": "first"})
    await page.goto(running.admin_url)
    lines, heading = page.locator("button.line"), page.locator("#decisions .heading")
    await page.locator("[data-decision=first]").click()
    await asyncio.gather(*(running.chat() for _ in range(50)))
    await expect(heading).to_contain_text(re.compile(r"Paused for [1-9]\d* s"))
    await expect(page.locator("[data-decision=hanging]")).to_contain_text("was running")
    await expect(lines).to_have_count(2)
    await page.get_by_role("button", name="Resume").click()
    await expect(lines).to_have_count(50)
    await expect(heading).not_to_contain_text("Paused")

    # A pointer that is merely left on the list does not hold it for long.
    await lines.first.hover()
    await expect(heading).to_contain_text("Paused")
    await running.chat(headers={"X-Request-Id": "last"})
    await expect(lines.first).to_have_attribute("data-decision", "last")
    await expect(heading).not_to_contain_text("Paused")
    hanging.cancel()


async def test_a_drain_that_needs_an_admin_key_says_so(with_admin, backend, page):
    running = await with_admin(
        await backend("a"), await backend("b"), auth={"keys": [{"name": "t", "key": "k"}]}
    )
    await page.goto(running.admin_url)
    await page.get_by_label("drain a").click()
    await expect(page.locator("#notice")).to_contain_text("Set admin.key")
    assert running.endpoint("a").state == "ready"


async def test_a_phone_finds_a_request_and_drains_a_server(with_admin, backend, page):
    name = "vllm-llama-70b-instruct-7d9f8c6b5-x2x9q.inference.svc.cluster.local"
    running = await with_admin(await backend(name), await backend("b"))
    await running.chat(headers={"X-Request-Id": "wanted"})
    await page.set_viewport_size(PHONE)
    await page.goto(running.admin_url)
    await expect(page.get_by_label("Request id")).to_be_in_viewport(ratio=1)
    for typed, place, shown in (("other", "#notice", "was not found"), (" wanted ", ".breakdown", "wanted")):
        await page.get_by_label("Request id").fill(typed)
        await page.get_by_role("button", name="Find").click()
        await expect(page.locator(place)).to_contain_text(shown)
        await expect(page.locator(place)).to_be_in_viewport(ratio=0.99)
    assert await cut_off(page) == []

    drain = page.get_by_label(f"drain {name}")
    box = await drain.bounding_box()
    assert box["x"] + box["width"] <= PHONE["width"]
    assert box["height"] >= 40
    await drain.click()
    await expect(row(page, name)).to_contain_text("drained")
    assert running.endpoint(name).state == "draining"


async def test_the_keyboard_opens_and_closes_a_request(with_admin, backend, page):
    running = await with_admin(await backend())
    await running.chat()
    await page.goto(running.admin_url)
    await expect(page.locator("button.line")).to_have_count(1)
    await page.get_by_role("tab", name="Resumed").focus()
    await page.keyboard.press("Tab")
    await running.chat()
    await next_poll(page)
    await page.keyboard.press("Enter")
    await expect(page.locator(".breakdown")).to_be_visible()
    await page.keyboard.press("Tab")
    await page.keyboard.press("Escape")
    await expect(page.locator(".breakdown")).to_have_count(0)
    await expect(page.locator("button.line").last).to_be_focused()


async def test_256_endpoints_fit_with_trouble_first_and_each_can_be_found(with_admin, backend, page):
    servers = [await backend(f"gpu-{number}", metrics=404) for number in range(256)]
    servers[99].metrics = vllm_metrics(running=9)
    await servers[200].stop()
    running = await with_admin(*servers, pool={"monitor": {"metrics": "2s", "health": "2s"}})
    await page.goto(running.admin_url)
    names = page.locator(".endpoint .name")
    await expect(page.locator("#health")).to_contain_text("255 of 256 endpoints ready")
    await expect(page.locator("#problems li", has_text="and 251 more")).to_have_count(1)
    await expect(page.locator("#problems li")).to_have_count(2)
    await expect(page.locator(".map i")).to_have_count(256)
    await expect(page.locator(".map")).to_be_in_viewport(ratio=1)
    await expect(names).to_have_count(10)

    await page.locator("#problems").get_by_role("button", name="gpu-200").click()
    await expect(row(page, "gpu-200")).to_be_in_viewport()
    await page.get_by_label("Order of endpoints").select_option("Busiest first")
    await expect(names.first).to_have_text("gpu-99")

    # The order holds while the pointer is on a row, so that a click cannot land on another server.
    await page.get_by_label("drain gpu-99").hover()
    servers[98].metrics = servers[1].metrics = vllm_metrics(running=50)
    # In a pool this large, a metrics page that was missing is asked for again only after about 20 s.
    await expect(row(page, "gpu-1")).to_contain_text("50", timeout=60_000)
    await expect(names.first).to_have_text("gpu-99")
    await page.mouse.move(0, 0)
    await expect(names.first).to_have_text("gpu-1")

    await page.get_by_role("button", name="Show all 256").click()
    await expect(names).to_have_count(256)
    await page.set_viewport_size(PHONE)
    await page.get_by_label("Filter endpoints").fill("GPU-255 ready")
    await expect(names).to_have_text(["gpu-255"])
    page.on("dialog", lambda dialog: dialog.accept())  # A change of order may have just moved its row.
    await page.get_by_label("drain gpu-255").click()
    await eventually(lambda: running.endpoint("gpu-255").state == "draining")
    assert await cut_off(page) == []


async def test_a_resumed_stream_is_counted_and_marked(with_admin, sim, page):
    servers = {name: await sim(name, speed=1) for name in "ab"}
    running = await with_admin(*servers.values())
    reply = await running.open_chat(stream=True, max_tokens=100)
    await reply.content.readline()
    await servers[reply.headers["X-LLMProxy-Endpoint"]].close()
    await reply.read()
    await page.goto(running.admin_url)
    await expect(page.locator("#health")).to_contain_text("1 stream resumed")
    await expect(page.locator("button.line")).to_contain_text("resumed")
    await expect(page.locator("#failures")).to_contain_text("No request has failed")

    await asyncio.gather(*(running.chat(max_tokens=1) for _ in range(50)))
    await expect(page.locator("#decisions .list")).not_to_contain_text("resumed")
    await page.get_by_role("tab", name="Resumed").click()
    await expect(page.locator("button.line")).to_have_count(1)
    await page.locator("button.line", has_text="resumed").click()
    await expect(page.locator(".breakdown")).to_contain_text(reply.headers["X-Request-Id"])


async def test_ranks_open_under_their_server_and_show_in_a_decision(with_admin, backend, page):
    second = vllm_metrics(waiting=3, running=8, kv=0.9).replace('engine="0"', 'engine="1"')
    running = await with_admin(await backend(metrics=vllm_metrics(running=1, kv=0.1, extra=second)))
    await page.goto(running.admin_url)
    await expect(row(page, "a")).to_contain_text("2 ranks")
    await expect(page.locator(".ranks")).to_have_count(0)
    await page.get_by_role("button", name="a", exact=True).click()
    cells = page.locator(".ranks tbody tr").last.locator("td")
    await expect(cells).to_have_text(["1", "11", "8", "3", "90%", "an estimate"])
    await running.chat()
    await page.locator("button.line").click()
    await expect(page.locator(".chosen")).to_contain_text("a rank 0")


async def test_it_shows_roles_and_both_picks_of_a_split(with_admin, sim, page):
    servers = {role: await sim(kv_connector="nixl") for role in ("prefill", "decode")}
    for role, server in servers.items():
        server.entry |= {"name": role[0], "labels": {"llm-d.ai/role": role}}
    running = await with_admin(*servers.values(), pool={"split": {"connector": "nixl", "min_uncached": 100}})
    await running.chat("word " * 500, headers={"X-Request-Id": "long"})
    await running.chat(headers={"X-Request-Id": "short"})
    await page.goto(running.admin_url)
    await expect(page.locator(".endpoint td:first-child .note")).to_have_text(["prefill", "decode"])
    await page.locator("button.line", has_text="prefill on p").click()
    await expect(page.locator(".attempt h3")).to_have_text(["Attempt 1: decode", "Attempt 1: prefill"])
    await expect(page.locator(".chosen .name")).to_have_text(["d ✓", "p ✓"])
    await page.locator("[data-decision=short]").click()
    await expect(page.locator(".breakdown")).to_contain_text("Not split")

    await servers["decode"].close()
    await expect(page.locator("#problems")).to_contain_text("only its prefill servers are ready")


async def test_it_shows_other_replicas_requests_and_says_when_it_cannot(with_admin, backend, valkey, page):
    store, servers = await valkey(), [await backend(name) for name in "ab"]
    here, there = [await with_admin(*servers, state={"url": store.url, "timeout": "2s"}) for _ in range(2)]
    await there.chat(model="mistyped")
    await page.goto(here.admin_url)
    await expect(page.locator("#failures .message")).to_contain_text("'mistyped' does not exist")
    await expect(page.locator("#health")).to_contain_text("Healthy")

    store.kill()
    await expect(page.locator("#problems")).to_contain_text("store")
    await expect(page.locator("#health")).to_contain_text("Needs attention")
    await page.get_by_label("drain a").click()
    await expect(page.locator("#notice")).to_contain_text(re.compile("a is draining. .*store"))


async def test_it_shows_the_fleet_live_opens_a_decision_and_drains(with_admin, backend, page, monkeypatch):
    monkeypatch.setattr(history, "STEP", 0.5)
    a, b = await backend("a", metrics=vllm_metrics(kv=0.42)), await backend("b", metrics=vllm_metrics(500))
    scheduler = {"filters": ["low-queue"], "scorers": [{"type": "least-requests", "weight": 3}]}
    running, loaded = await with_admin(a, b, pool={"scheduler": scheduler}), []
    page.on("request", lambda request: loaded.append(request.url))
    await page.goto(running.admin_url)
    await expect(page.get_by_text("No requests yet")).to_be_visible()
    await expect(page.locator("tr[data-key=a]")).to_contain_text("42%")
    await expect(page.locator("tr[data-key=b]")).to_contain_text("saturated")

    await running.chat(stream=True)
    await page.locator("button.line").click()
    await expect(page.locator(".chosen")).to_contain_text("3.00")
    await expect(page.locator(".removed")).to_contain_text("removed by low-queue")
    await expect(page.locator(".tile").nth(1)).to_contain_text(re.compile(r"peak [\d.]+ m?s"))

    await page.get_by_label("drain b").click()
    await expect(page.locator("tr[data-key=b]")).to_contain_text("drained")
    assert running.endpoint("b").state == "draining"
    await page.get_by_label("restore b").click()
    await expect(page.get_by_label("drain b")).to_be_visible()
    assert all(url.startswith(running.admin_url) for url in loaded)


async def test_it_says_who_is_held_and_why(with_admin, overload, page):
    running = await with_admin(overload.backend)
    await overload.fill(running)
    overload.send(running)
    await page.goto(running.admin_url)
    await expect(page.locator(".counts")).to_contain_text("1 queued")
    held = page.locator("#waiting button.line", has_text="its turn at a full endpoint")
    await expect(held).to_have_count(1)
    await page.locator("#decisions button.line", has_text="held").click()
    await expect(page.locator(".breakdown")).to_contain_text("its turn at a full endpoint")


async def test_it_shows_fallbacks_and_resumes(cut_fallback, page):
    await page.goto(cut_fallback.admin_url)
    await expect(page.locator("#health")).to_contain_text("1 fell back, 1 failed")
    await page.locator("button.line").click()
    for text in ("Fallbackssmall", "not resumed (several_choices)", "Obstacle"):
        await expect(page.locator(".breakdown")).to_contain_text(text)


async def test_names_and_ids_stay_text(with_admin, backend, page):
    pool = pool_of(await backend(MARKUP, models=[MARKUP]))
    pool["discovery"][0]["endpoints"][0]["labels"] = {"topology.kubernetes.io/zone": MARKUP}
    running = await with_admin(pools={MARKUP: pool})
    await running.chat(model=MARKUP, headers={"X-Request-Id": MARKUP})
    await page.goto(running.admin_url)
    await page.get_by_label("Request id").fill(MARKUP)
    await page.keyboard.press("Enter")
    for place in (
        ".pool h2",
        ".pool .chip",
        ".pool .name",
        ".pool .name + .note",
        ".chosen",
        ".breakdown .note",
    ):
        await expect(page.locator(place)).to_contain_text(MARKUP)
    await running.chat(model=f"no{MARKUP}")
    await expect(page.locator("#failures .name")).to_have_text(f"no{MARKUP}")
    await expect(page.locator("#failures .message")).to_contain_text(MARKUP)
    await expect(page.locator("main img")).to_have_count(0)


async def test_empty_sleeping_and_queueing_pools_say_so(with_admin, page):
    scaled = pool_of(pre_schedule={"type": "scale-from-zero"})
    pools = {"empty": pool_of(), "sleepy": scaled, "wanted": scaled}
    running = await with_admin(pools=pools, models={"m": {"pool": "wanted"}})
    waiting = asyncio.create_task(running.chat())
    await page.goto(running.admin_url)
    await expect(page.locator("[data-key=empty]")).to_contain_text("No endpoints")
    await expect(page.locator("[data-key=sleepy]")).to_contain_text("The next request wakes this pool")
    await expect(page.locator("[data-key=wanted]")).to_contain_text("1 queued")
    await expect(page.locator("#decisions button.line")).to_contain_text("queued")
    await expect(page.locator("#waiting button.line")).to_contain_text("its pool to wake")
    await expect(page.locator("#problems li")).to_contain_text(
        ["The pool empty cannot serve: it has no endpoints.", "The pool wanted is not awake: 1 request waits"]
    )
    await expect(page.locator("#problems li")).to_have_count(2)
    waiting.cancel()


async def test_it_follows_the_theme_and_says_when_it_is_disconnected(with_admin, backend, page):
    running = await with_admin(await backend())
    await page.emulate_media(color_scheme="dark")
    await page.goto(running.admin_url)
    await expect(page.get_by_role("status")).to_have_text("Live")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(11, 13, 20)")
    await page.get_by_text("Theme").click()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 249)")

    await running.admin_server.close()
    await expect(page.get_by_role("status")).to_have_text("Disconnected")
    await expect(page.get_by_text("What you see is from")).to_be_visible()
    await with_admin(await backend("later"), admin={"listen": running.admin_url})
    await expect(page.locator("tr[data-key=later]")).to_be_visible()
    await expect(page.get_by_text("What you see is from")).to_be_hidden()


async def test_it_asks_for_the_key(with_admin, backend, page):
    running = await with_admin(await backend(), admin={"key": "right"})
    await page.goto(running.admin_url)
    for typed, shown in (("wrong", "That key was not accepted."), ("right", "Recent decisions")):
        await expect(page.get_by_label("Admin key")).to_be_focused()
        await page.keyboard.type(typed)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()


async def test_another_sites_page_can_neither_read_nor_drive_it(with_admin, backend, page, aiohttp_server):
    async def blank(_):
        return web.Response(text="<p>Another site</p>", content_type="text/html")

    running, site = await with_admin(await backend()), web.Application()
    site.router.add_get("/", blank)
    await page.goto(str((await aiohttp_server(site)).make_url("/")))
    attempts = """([url, body]) => Promise.all([
        fetch(`${url}/api/endpoints`),
        fetch(`${url}/api/explain`, {method: "POST", body: JSON.stringify(body)}),
        fetch(`${url}/api/drain?endpoint=a`, {method: "POST", mode: "no-cors"}),
    ].map((reply) => reply.then((reply) => reply.text(), () => "")))"""
    assert await page.evaluate(attempts, [running.admin_url, chat_body()]) == ["", "", ""]
    assert running.endpoint("a").state == "ready"


async def test_a_key_is_added_and_revoked(with_admin, backend, page):
    running = await with_admin(await backend(), admin={"key": "admin"}, auth={"keys": [key()]})
    await page.goto(running.admin_url)
    await page.get_by_label("Admin key").fill("admin")
    await page.keyboard.press("Enter")
    await page.get_by_text("Add a client key").click()
    await expect(page.locator("#key-form").get_by_label("Name")).to_be_focused()
    await page.keyboard.type("new")
    await page.get_by_label("Tokens a day").fill("5000")
    await page.get_by_label("Expires").fill("soon")
    await page.keyboard.press("Enter")
    await expect(page.locator("#notice")).to_contain_text("is not a time to come")
    await page.get_by_label("Expires").fill("2999-01-01")
    await page.keyboard.press("Enter")
    await expect(row(page, "new")).to_contain_text(re.compile("expires 2999-01-01.*5,000 of 5,000"))
    await expect(page.locator("#secret")).to_be_in_viewport()
    made = {"Authorization": f"Bearer {await page.locator('#secret').text_content()}"}
    assert (await running.chat(headers=made)).status == 200
    await page.set_viewport_size(PHONE)
    assert await cut_off(page) == []
    await page.get_by_role("button", name="Done").click()
    await expect(page.locator("#secret")).to_have_text("")

    page.once("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Revoke").click()
    await expect(row(page, "new")).to_have_count(0)
    assert (await running.chat(headers=made)).status == 401


async def test_it_shows_each_keys_use_its_budget_and_a_rejected_reload(with_admin, backend, page):
    keys = [
        key(tokens_per_day=900, max_concurrent=4),
        key(MARKUP, requests_per_minute=60, over_limit="demote"),
    ]
    running = await with_admin(await backend(script=using(321, 45)), auth={"keys": keys})
    await running.chat(headers=TEAM)
    await page.goto(running.admin_url)
    await expect(page.locator("#keys tr[data-key=team]")).to_contain_text(
        re.compile("321.*45.*53[45] of 900")
    )
    await expect(page.locator("#keys")).to_contain_text(MARKUP)
    running.proxy.recorder.counts.reload_error = MARKUP
    await expect(page.locator("#problems")).to_contain_text(f"with all of its keys: {MARKUP}")
