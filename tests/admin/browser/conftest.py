"""The dashboard in real Chromium. Set SCREENSHOTS to a folder to keep a picture of each test's end."""

import os

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import require

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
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
