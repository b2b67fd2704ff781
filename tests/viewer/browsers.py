"""Chromium and Firefox, which contact nothing but the viewer, and a tab to drive them by."""

import os
import re
import shutil
from contextlib import contextmanager

PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
WINDOW = (1300, 900)
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


def has_browser(name="chromium"):
    return all(map(shutil.which, PROGRAMS[name]))


def open_browser(name="chromium"):
    """Given both programs, Selenium downloads nothing. The driver makes a new, empty profile."""
    from selenium import webdriver

    program, driver = map(shutil.which, PROGRAMS[name])
    if name == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location = program
        options.add_argument("-headless")
        options.preferences.update(FIREFOX_PREFERENCES)
        return webdriver.Firefox(options, webdriver.FirefoxService(driver))
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in CHROMIUM_FLAGS + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Tab:
    def __init__(self, browser, url, stop_viewer=None):
        self.browser, self.url, self.stop_viewer = browser, url, stop_viewer

    def open(self, path):
        self.browser.get(f"{self.url}/{path}")

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.browser.execute_script(script, selector)

    def text(self, selector):
        """That of all the matches, with single spaces."""
        return " ".join(" ".join(self.each(selector)).split())

    def press(self, keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(keys).perform()

    def point(self, x, y, *, click=False, kind="mouse"):
        """At a place in the window, with the mouse or by "touch"."""
        from selenium.webdriver.common.actions.action_builder import ActionBuilder
        from selenium.webdriver.common.actions.pointer_input import PointerInput

        actions = ActionBuilder(self.browser, PointerInput(kind, kind), duration=0)
        actions.pointer_action.move_to_location(round(x), round(y))
        if click:
            actions.pointer_action.pointer_down().pointer_up()
        actions.perform()

    def middle(self, selector):
        self.each(selector, "e === document.querySelector(arguments[0]) && e.scrollIntoView({block: 'center'})")
        box = self.each(selector, "e.getBoundingClientRect().toJSON()")[0]
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    @contextmanager
    def resized(self, width, height=800):
        if self.browser.name == "chrome":  # its window gets no narrower than 500
            metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
            self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.browser.set_window_size(max(width, 500), height)
        try:
            yield
        finally:
            self.browser.set_window_size(*WINDOW)
            if self.browser.name == "chrome":
                self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def until(self, condition):
        from selenium.common import WebDriverException
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.browser, 60, 0.05, [WebDriverException]).until(lambda _: condition())

    def shows(self, selector, text):
        self.until(lambda: text in self.text(selector))

    def at(self, pattern):
        ready = "return document.readyState == 'complete' ? location.href : ''"
        # Firefox gives None while it leaves a page.
        self.until(lambda: re.search(pattern, self.browser.execute_script(ready) or ""))
