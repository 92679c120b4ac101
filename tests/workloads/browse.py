"""Opens a page in headless Chromium, and prints what it did and what it shows. Usage: browse.py FILE"""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

LOOK = """() => {
    const all = selector => [...document.querySelectorAll(selector)];
    const light = colour => {
        const [red, green, blue] = colour.match(/[\\d.]+/g).map(part => ((part / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const behind = element => {
        const colour = getComputedStyle(element).backgroundColor;
        return colour.startsWith("rgba") ? behind(element.parentElement) : colour;
    };
    const contrast = element => {
        const ratio = light(getComputedStyle(element).color) / light(behind(element));
        return Math.max(ratio, 1 / ratio);
    };
    return {
        text: document.body.innerText,
        headings: all("h2").map(heading => heading.innerText),
        tags: [...new Set(all("*").map(element => element.localName))],
        figures: all("[data-json]").map(cell => [cell.dataset.json, cell.innerText]),
        lanes: all(".lane").map(lane => [lane.title, [...lane.children].map(layer => [layer.className, getComputedStyle(layer).clipPath])]),
        leastContrast: Math.min(...all("h1, h2, p, td, th, span, li, small, footer").map(contrast)),
        background: behind(document.body),
        overflow: document.documentElement.scrollWidth - innerWidth,
    };
}"""

seen = {"requests": [], "complaints": []}
with sync_playwright() as driver:
    browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
    for name, scheme, width in [("light", "light", 1200), ("dark", "dark", 1200), ("phone", "light", 390)]:
        page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 900})
        page.on("request", lambda request: seen["requests"].append(request.url))
        page.on("console", lambda message: seen["complaints"].append(message.text))
        page.on("pageerror", lambda error: seen["complaints"].append(error.message))
        page.goto(Path(sys.argv[1]).resolve().as_uri())
        seen[name] = page.evaluate(LOOK)
print(json.dumps(seen))
