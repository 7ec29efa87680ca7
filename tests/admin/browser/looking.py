"""Ways to look at the page."""

MARKUP = "<img/src=x/onerror=alert(1)>"
PHONE = {"width": 360, "height": 740}


def row(page, name):
    return page.locator(f"tr[data-key='{name}']")


async def next_poll(page):
    """Returns when the page has shown an answer to a poll that began after this call."""
    for _ in range(2):
        await page.wait_for_event("request", lambda request: "dashboard/state" in request.url)


async def cut_off(page):
    """Gives the text of every element that hides a part of its width, or juts out of the window."""
    return await page.evaluate("""() => [...document.querySelectorAll("main *")]
        .filter((each) => !each.closest(".scroll, svg, thead"))
        .filter((each) => each.getBoundingClientRect().right > innerWidth
            || (getComputedStyle(each).overflowX !== "visible" && each.scrollWidth > each.clientWidth + 1))
        .map((each) => each.textContent)""")
