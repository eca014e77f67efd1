"""Headless Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import TIMEOUT_S


@contextlib.contextmanager
def chromium():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def watched_page(browser, url, **options):
    """Fails if a script fails, the policy blocks anything, or another site is asked."""
    problems = []

    def on_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    with browser.new_context(**{"viewport": {"width": 1440, "height": 900}} | options) as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", on_message)
        page.on("request", lambda asked: asked.url.startswith(url) or problems.append(asked.url))
        try:
            page.goto(url)
            yield page
        finally:
            assert problems == []
