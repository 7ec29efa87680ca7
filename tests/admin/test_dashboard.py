"""The dashboard in real Chromium. Set SCREENSHOTS to a folder to keep a picture of each test's end."""

import asyncio
import os
import re

import pytest
from aiohttp import web
from playwright.async_api import async_playwright, expect

from llmproxy.admin import history
from tests.support.backend import vllm_metrics
from tests.support.programs import require
from tests.support.proxy import chat_body, pool_of
from tests.tenants.teams import TEAM, key, using

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img/src=x/onerror=alert(1)>"
expect.set_options(timeout=20_000)


@pytest.fixture
async def page(request):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require("chromium"), args=QUIET)
        page, problems = await browser.new_page(viewport={"width": 1400, "height": 800}), []
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        yield page
        if folder := os.environ.get("SCREENSHOTS"):
            await page.screenshot(path=f"{folder}/{request.node.name}.png")
        await browser.close()
    assert not problems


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
    await expect(page.locator("tr[data-key=b]")).to_contain_text("draining")
    assert running.endpoint("b").state == "draining"
    await page.get_by_label("restore b").click()
    await expect(page.get_by_label("drain b")).to_be_visible()
    assert all(url.startswith(running.admin_url) for url in loaded)


async def test_it_says_who_is_held_and_why(with_admin, overload, page):
    running = await with_admin(overload.backend)
    await overload.fill(running)
    overload.send(running)
    await page.goto(running.admin_url)
    await expect(page.locator(".counts")).to_contain_text("1 held for fairness")
    await page.locator("button.line", has_text="held for fairness").click()
    await expect(page.locator(".breakdown")).to_contain_text("its turn at a full endpoint")


async def test_it_shows_fallbacks_and_resumes(cut_fallback, page):
    await page.goto(cut_fallback.admin_url)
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
    for place in (".pool h2", ".pool .chip", ".pool .name", ".pool .note", ".chosen", ".breakdown .note"):
        await expect(page.locator(place)).to_contain_text(MARKUP)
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
    await expect(page.locator("button.line")).to_contain_text("queued")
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
        await page.get_by_label("Admin key").fill(typed)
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
