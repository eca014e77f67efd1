"""The dashboard, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.gateway.browsing import chromium, watched_page
from tests.gateway.scene import CARDS, ODD_NODE, ODD_TENANT
from tests.gateway.serving import TOKEN, Gateway


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser, gateway):
    with watched_page(browser, gateway.url) as opened:
        expect(opened.locator(".tile")).to_have_count(3)
        yield opened


def style(locator, name):
    return locator.evaluate("(node, name) => getComputedStyle(node)[name]", name)


def test_the_overview_shows_every_card_and_follows_the_pool(page, module_pool):
    for state, count in CARDS.items():
        expect(page.locator(f".map .card.{state}")).to_have_count(count)
    shown = [state for state, count in CARDS.items() if count]
    looks = {style(page.locator(f".map .card.{state}").first, "background") for state in shown}
    assert len(looks) == len(shown)
    expect(page.locator(".entries li", has_text="greedy")).to_contain_text("over quota")
    expect(page.locator("tr", has=page.locator(".meter"), has_text="vision")).to_contain_text(
        "3 / 3"
    )
    expect(page.locator(".chart svg")).to_have_attribute(
        "aria-label", re.compile("4.25 booked, 0.9")
    )
    expect(page.locator(".chart")).to_contain_text("since this gateway started")
    grant = module_pool.wire.request({"gpu": 1}, priority=9)
    expect(page.locator(".map .card.free")).to_have_count(1)
    module_pool.wire.release(grant)


def test_keyboard_alone_searches_and_opens_a_node_and_its_lease(page):
    page.keyboard.press("/")
    page.keyboard.type("ada")
    expect(page.locator(".map .card:not(.faded)")).to_have_count(2)
    for _ in "ada":
        page.keyboard.press("Backspace")
    expect(page.locator(".tile")).to_have_count(3)
    page.locator(".chips a").last.focus()
    page.keyboard.press("Tab")
    expect(page.locator("#tip")).to_contain_text("train (vision)")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".tile:focus")).to_have_attribute("data-node", ODD_NODE)
    page.keyboard.press("Home")
    for _ in range(2):  # focus outlasts a refresh
        page.wait_for_event("response", lambda response: "/map" in response.url)
    page.keyboard.press("Enter")
    expect(page.locator("main h1")).to_have_text("n1")
    expect(page.locator("main tr", has_text="Xid 79")).to_contain_text("Unhealthy")
    page.get_by_role("link", name="notebook").first.press("Enter")
    expect(page.locator("main h1")).to_have_text("notebook")
    expect(page.locator("main")).to_contain_text("no work for 2h")


def test_a_state_filters_the_map_and_the_theme_is_remembered(page):
    page.locator(".chip", has_text="Offline").click()
    expect(page.locator(".tile")).to_have_count(1)
    light = style(page.locator("body"), "backgroundColor")
    page.get_by_role("button", name="dark theme").click()
    page.reload()
    expect(page.locator(".tile")).to_have_attribute("data-node", "gone")
    assert style(page.locator("body"), "backgroundColor") != light


def test_names_stay_text_on_every_page(page):
    odd_id = '<img src=x onerror="document.title=1">/\\u001b[2J\\u000a?#%'
    shown = {"Nodes": ODD_NODE, "Devices": odd_id, "Tenants": ODD_TENANT, "History": odd_id}
    for title, name in (shown | {"Leases": odd_id}).items():
        page.locator("#nav").get_by_text(title).click()
        expect(page.locator("main h1")).to_have_text(title)
        expect(page.locator("main")).to_contain_text(name)
        expect(page.locator("main img, main script, td b")).to_have_count(0)
    for name in (odd_id, ODD_NODE):
        page.get_by_role("link", name=name).first.click()
        expect(page.locator("main h1")).to_have_text(name)
        expect(page.locator("main")).to_contain_text("T4")


def test_a_queued_request_says_why_and_the_api_page_needs_no_other_site(page, gateway):
    page.locator("#nav").get_by_text("Queue").click()
    expect(page.locator("main h1")).to_have_text("Queue")
    page.get_by_role("link", name="greedy").click()
    expect(page.locator("main")).to_contain_text("raise the tenant's limit of gpu")
    page.goto(f"{gateway.url}/docs")
    page.locator("summary", has_text="/api/v1/request").click()
    expect(page.locator("details[open]")).to_contain_text("Slots, all or none")


def test_it_asks_for_the_token_and_says_when_the_connection_is_lost(browser, gateway, module_pool):
    guarded = Gateway(module_pool, "--allow-host", "gpus.invalid").wait_ready()
    with watched_page(browser, guarded.url) as page:
        for token, outcome in (("wrong", "That token was refused"), (TOKEN, "Needs attention")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(outcome)).to_be_visible()
        page.context.set_offline(True)
        expect(page.get_by_role("status")).to_have_text("disconnected")
        page.context.set_offline(False)
        expect(page.get_by_role("status")).to_have_text("live")
        guarded.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("This is the pool as of")
        expect(page.locator(".tile")).to_have_count(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "warning"), [("allocator", "No allocator leads"), ("table", "The slot table is")]
)
def test_it_says_when_its_data_is_stale(page, module_pool, service, warning):
    getattr(module_pool, service).pause()
    try:
        expect(page.get_by_role("alert")).to_contain_text(warning)
        expect(page.get_by_role("status")).to_have_text("stale")
    finally:
        getattr(module_pool, service).resume()
    expect(page.get_by_role("status")).to_have_text("live")


@pytest.mark.slow
def test_at_10000_gpus_a_grant_redraws_only_its_own_card(browser, pool):
    rows = (f"n{number},96000,786432,8,A100" for number in range(1250))
    (nodes := pool.dir / "nodes.csv").write_text(
        "\n".join(["sn,cpu_milli,memory_mib,gpu,model", *rows])
    )
    large = Gateway(pool)
    pool.start_core()
    pool.start("fleet", nodes).wait_ready()
    large.wait_ready().wait_cards(free=10_000)
    with watched_page(browser, large.url) as page:
        expect(page.locator(".map .card.free")).to_have_count(10_000)
        page.evaluate("""() => {
            window.touched = new Set();
            const note = (changes) => changes.forEach((change) => touched.add(change.target));
            const all = { subtree: true, childList: true, attributes: true };
            new MutationObserver(note).observe(document.querySelector(".tiles"), all);
        }""")
        pool.wire.request({"gpu": 1}, "needle", node="n777")
        expect(page.locator(".map .card.leased")).to_have_count(1)
        assert page.evaluate("touched.size") == 2  # the card, and its node's label
        page.get_by_role("searchbox").fill("needle")
        expect(page.locator(".tile")).to_have_text(["n777"])
