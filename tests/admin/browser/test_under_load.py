"""What the dashboard says when the fleet is in trouble, and that it can still be used then."""

import json
import re
import time

from playwright.async_api import expect

from llmproxy.admin import silence, verdict
from llmproxy.admin.operations import Operations
from llmproxy.admin.speeds import Sample
from tests.admin.browser.looking import MARKUP, PHONE, cut_off, next_poll, row
from tests.batches.jobs import User, line
from tests.gateway.wire import hanging
from tests.support.backend import DONE, event, vllm_metrics
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, key, sent_by

LAPTOP = {"width": 1366, "height": 650}
SCREENS = (PHONE, {"width": 1280, "height": 720}, LAPTOP, {"width": 1920, "height": 1080})
HEIGHT_OF_TEXT = """(element) => {
    const range = new Range();
    range.selectNodeContents(element);
    return range.getBoundingClientRect().height / parseFloat(getComputedStyle(element).fontSize);
}"""
LOWEST_CONTRAST = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const light = (...layers) => {
        for (const layer of layers) { pen.fillStyle = layer; pen.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((each) => each / 255)
            .map((each) => (each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) =>
        node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    const places = document.querySelectorAll("header, #health, .request > [aria-expanded=true]");
    return Math.min(...[...places].flatMap((place) =>
        ["plain", "accent", "good", "info", "warn", "bad"].map((tone) => {
            const pill = place.appendChild(document.createElement("span"));
            pill.className = "pill";
            pill.dataset.tone = tone;
            const [text, ground] = [light(getComputedStyle(pill).color), light(...behind(pill))];
            pill.remove();
            return Math.max(text / ground, ground / text);
        })));
}"""


async def test_a_full_fleet_says_so_and_lists_all_who_wait(with_admin, backend, page, send, monkeypatch):
    monkeypatch.setattr(verdict, "FULL_AFTER", 0.1)
    monkeypatch.setattr(silence, "SILENT_AFTER", 0.1)
    server = await backend("mute", script=hanging)
    running = await with_admin(server, pool={"max_in_flight": 2}, auth={"keys": [key(MARKUP)]})
    send(running, 62, headers=sent_by(MARKUP))
    await page.goto(running.admin_url)
    await expect(page).to_have_title("Full · llmproxy")
    await expect(page.locator("#load")).to_contain_text(
        re.compile(r"62 requestsfull60 waiting, the longest for \d")
    )
    await expect(page.locator("#slowest")).to_contain_text("mutesilent")
    await expect(row(page, "mute").locator("[data-label=Oldest]")).to_have_text(re.compile(r"\d m?s"))
    await expect(page.locator("#problems")).to_contain_text("muteIt passes its probes but does not answer")
    await expect(page.locator("#keys tbody td")).to_contain_text([MARKUP, "2", "60"])

    waiting = page.locator("#waiting button.line")
    await expect(page.locator("#waiting .heading")).to_contain_text("50 of 60")
    await page.locator("#waiting").get_by_role("button", name="Show all").click()
    await expect(waiting).to_have_count(60)
    await expect(waiting.first).to_contain_text(f"{MARKUP}mroom under max_in_flight")
    await waiting.first.click()
    await expect(page.locator(".breakdown")).to_contain_text(
        re.compile(r"Queued[1-9][\d.]* m?s so far, for room")
    )
    await expect(page.locator("main img")).to_have_count(0)


async def test_an_engines_queue_is_listed_and_an_address_stays_on_one_line(with_admin, backend, page, send):
    name = "10.120.14.5:8000"
    server = await backend(name, script=hanging, metrics=vllm_metrics(running=2, waiting=58))
    running = await with_admin(server, pool={"hold": {"enabled": False}})
    send(running, 60)
    await page.goto(running.admin_url)
    await expect(page.locator("#waiting .heading")).to_contain_text("50 of 58")
    await page.locator("#waiting button.line").first.click()
    await expect(page.locator("#waiting button.line").first).to_contain_text(f"room in {name}")
    await expect(page.locator(".breakdown")).to_contain_text(re.compile(r"In engine[\d.]+ m?s so far"))
    for screen in SCREENS[2:]:
        await page.set_viewport_size(screen)
        for place in (".endpoint .name", ".chosen .name", "#decisions button.line > :nth-child(3)"):
            assert await page.locator(place).first.evaluate(HEIGHT_OF_TEXT) < 2, (screen, place)


async def test_a_slow_server_is_named_from_one_reply_and_not_a_larger_model(with_admin, backend, page):
    running = await with_admin(*[await backend(name) for name in ("rare", "quick", "large")])
    speeds = next(each for each in running.proxy.services if isinstance(each, Operations)).history.speeds
    for name, model, times in (("quick", "m", [0.02] * 3), ("rare", "m", [0.2]), ("large", "n", [2] * 3)):
        speeds.add([Sample(running.endpoint(name).url, model, each, 5) for each in times], time.time())
    await page.goto(running.admin_url)
    await expect(page.locator("#slowest")).to_contain_text(
        "rareslowIt takes 200 ms for a reply, against the 20 ms"
    )


async def test_draining_a_models_last_server_asks_first_and_is_then_a_problem(with_admin, backend, page):
    running = await with_admin(*[await backend(name, models=[name[0]]) for name in ("m1", "m2", "n1", "n2")])
    await page.goto(running.admin_url)
    await page.get_by_label("drain n1").click()
    await expect(page.get_by_label("restore n1")).to_be_enabled()
    async with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.accept())
        await page.get_by_label("drain n2").click()
    assert "can serve the model 'n'" in (await asked.value).message
    await expect(page.locator("#health")).to_contain_text("Degraded")
    await expect(page.locator("#problems")).to_contain_text("can serve the model 'n'")


async def test_what_is_not_known_is_not_shown_as_well(with_admin, backend, page):
    running = await with_admin(await backend(), auth={"keys": [key()]})
    await running.chat(headers=TEAM)
    await page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")
    await page.route("**/api/usage*", lambda route: route.abort())
    await page.goto(running.admin_url)
    await expect(page).to_have_title("Healthy · llmproxy")
    await expect(page.locator("#keys .heading")).to_contain_text("not known")
    await expect(row(page, "team").locator("td").nth(3)).to_have_text("–")
    await running.admin_server.close()
    await expect(page).to_have_title("Disconnected · llmproxy")
    await expect(page.locator("#health")).to_contain_text("Not known")


async def test_failures_are_grouped_open_as_themselves_and_keep_their_words(with_admin, backend, page):
    async def script(received):
        if b"plain" in received.body:
            await received.reply(f"Too large {MARKUP}", 413, {"content-type": "text/plain"})
        elif b"stream" in received.body:
            error = json.dumps({"error": {"message": "No grammar", "code": 400}}).encode()
            await received.stream(event(), b"data: %b\n\n" % error, DONE)
        else:
            await received.reply({"id": "chatcmpl-random"})

    running = await with_admin(await backend(script=script))
    for text in ("plain", "retried"):
        await running.chat(text, headers={"X-Request-Id": "r"})
    for _ in range(40):
        await running.chat(model="lama")
    await running.chat(stream=True)
    await page.goto(running.admin_url)
    await expect(page.locator("button.failure")).to_contain_text(
        ["stream upstream_error", "40 times since", "413"]
    )
    await expect(page.locator("#failures .message").last).to_have_text(f"Too large {MARKUP}")
    await expect(page.locator("button.line").first.locator(".pill")).to_have_text("error")
    await page.locator("button.failure").last.click()
    await expect(page.locator("#failures .breakdown .note")).to_contain_text("· 413")

    await page.get_by_label("Request id").fill("chatcmpl-random")
    await page.keyboard.press("Enter")
    found = page.locator("#decisions .breakdown")
    await expect(found.locator(".note")).to_have_text("r · /v1/chat/completions · 200")
    await found.get_by_role("button", name="413").click()
    await expect(found).to_contain_text("Too large")


async def test_a_new_problem_moves_no_row_and_a_row_that_did_move_asks_first(with_admin, backend, page):
    a, b, c, d = [await backend(name) for name in "abcd"]
    running = await with_admin(a, b, c, d)
    await page.goto(running.admin_url)

    async def places():
        found = []
        for screen in SCREENS:
            await page.set_viewport_size(screen)
            found.append(await page.get_by_label("drain d").bounding_box())
        return found

    await expect(page.locator("#health")).to_contain_text("Healthy")
    before = await places()
    await a.stop()
    b.metrics = 404
    for _ in range(3):
        await running.chat(model="lama")
    await expect(page.locator("#problems li")).to_have_count(3)
    assert await places() == before

    # The page's clock stands still, so that the click is soon after the move however slow this machine is.
    await page.evaluate("() => { const now = performance.now(); performance.now = () => now }")
    await page.get_by_label("drain c").hover()
    await running.reload(pools={"default": pool_of(b, c, d)}, admin={"listen": "127.0.0.1:0"})
    await expect(row(page, "a")).to_have_count(0)
    async with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.dismiss())
        await page.mouse.down()
        await page.mouse.up()
    assert (await asked.value).message == "The rows have just moved. Drain d?"
    await next_poll(page)
    assert running.endpoint("d").state == "ready"


async def test_every_screen_shows_budgets_totals_and_legible_pills(with_admin, backend, page, send):
    keys = [key(tokens_per_day=1), key("lenient", tokens_per_day=1, over_limit="demote"), key("free")]
    full = await backend("b", script=hanging, models=["n"])
    pools = {"default": pool_of(await backend()), "full": pool_of(full, max_in_flight=1)}
    running = await with_admin(pools=pools, auth={"keys": keys})
    send(running, 30, model="n", headers=sent_by("free"))
    await eventually(lambda: full.requests)
    await User(running, "secret-free").submit(line(1, body=chat_body(model="n")))
    await running.chat(headers=TEAM)
    await running.chat(headers={**sent_by("lenient"), "X-Request-Id": "r"})
    await page.goto(running.admin_url)
    await expect(page.locator("#keys .pill")).to_have_text(["1 refused", "1 demoted"])
    await expect(page.locator("#batches")).to_contain_text("waits for spare capacity")
    await page.get_by_label("Request id").fill("r")
    await page.keyboard.press("Enter")
    total = page.locator(".chosen .meter b")
    for screen in SCREENS:
        await page.set_viewport_size(screen)
        await total.evaluate("(total) => total.closest('.attempt').scrollIntoView({ block: 'center' })")
        await expect(total).to_be_in_viewport(ratio=0.99)
        # A trial click fails if anything lies over its target.
        await row(page, "team").locator(".budget .note").click(trial=True)
        assert await cut_off(page) == []
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("html")).to_have_attribute("data-theme", scheme)
        assert await page.evaluate(LOWEST_CONTRAST) >= 4.5
