"""Headless Chromium, driven by Selenium."""

import os
import shutil

from selenium import webdriver

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")

_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    for flag in ("--headless", "--no-first-run", "--window-size=1280,1000", *(f"--disable-{x}" for x in _QUIET)):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # With the driver's path given, Selenium downloads nothing.
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
