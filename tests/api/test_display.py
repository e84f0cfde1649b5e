"""The HTML of models and reports, and the widgets, as a real browser shows them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import numpy as np
import pytest

import jaxref
from jaxref import ops

SCRIPT = "<script>window.ran = true</script>"
TIMEOUT_SECONDS = 180

NOTEBOOK = f"""
import numpy as np, jaxref
from jaxref import ops
x = np.float32([[1, 2, 3], [4, 5, 6]])
model = jaxref.trace(lambda x: {{"$x_$": ops.negate(x), {SCRIPT!r}: ops.relu(x)}}, x[0])
report = jaxref.check(model, x, {{"$x_$": -x + np.float32([[0], [1]]), {SCRIPT!r}: x}}, budget=0)
pool = jaxref.explore_operator(ops.max_pool, np.ones((1, 6, 6, 1), "float32"), kernel=[2, 3])
display(model, report, report.explore(), pool)
"""


@pytest.fixture
def page(peer, needs):
    playwright = peer("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    needs(chromium, "chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, chromium_sandbox=os.getuid() != 0
        )
        page = browser.new_page(viewport={"width": 1300, "height": 2400})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        yield page
        browser.close()


@pytest.fixture
def jupyterlab_url(tmp_path):
    """Serve one notebook with JupyterLab on loopback, and return its URL."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(NOTEBOOK)], metadata=kernel
    )
    nbformat.write(notebook, tmp_path / "try.ipynb")
    token = secrets.token_hex()
    directories = {f"JUPYTER_{x}_DIR": str(tmp_path / x) for x in ("CONFIG", "DATA", "RUNTIME")}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        # These features would send network requests.
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=tmp_path,
        env=os.environ | directories | {"JUPYTER_TOKEN": token},
    )
    try:
        for _ in range(10 * TIMEOUT_SECONDS):
            if server.poll() is not None or any(tmp_path.glob("RUNTIME/jpserver-*.html")):
                break
            time.sleep(0.1)
        [server_file] = tmp_path.glob("RUNTIME/jpserver-*.json")
        port = json.loads(server_file.read_text())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/try.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def open_report(page, report, directory):
    """Open a report's page, and return the URLs that it requested."""
    file, requested_urls = directory / "report.html", []
    file.write_text(report.to_html(), encoding="utf-8")
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(file.as_uri())
    return [url for url in requested_urls if not url.startswith("data:")]


def test_the_page_gives_the_verdict_then_the_location_and_cause_then_plots(page, tmp_path):
    model = jaxref.load(jaxref.example("digits_int8.tosa"))
    images = np.load(jaxref.example("digits_int8.input.npy"))
    report = jaxref.check(model, images, dict(np.load(jaxref.example("digits_int8.faulty.npz"))))
    assert open_report(page, report, tmp_path) == [(tmp_path / "report.html").as_uri()]
    verdict, location, cause = [line for line in page.inner_text("body").splitlines() if line][:3]
    assert verdict.startswith("FAIL")
    assert "op conv2 (CONV2D)" in location
    assert "pad_with_zero" in cause
    assert "With pad_with_zero" in page.inner_text("pre")
    widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
    assert len(widths) == 8
    assert min(widths) > 300
    page.set_viewport_size({"width": 700, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= 700


def test_names_are_escaped_on_the_page(page, tmp_path):
    x = np.float32([1, -2])
    model = jaxref.trace(lambda x: {SCRIPT: ops.negate(x), "$x_$": ops.relu(x)}, x)
    open_report(page, jaxref.check(model, x, {SCRIPT: x, "$x_$": x}, budget=0), tmp_path)
    assert page.locator("script").count() == 0
    assert {SCRIPT, "$x_$"} <= set(page.locator("td").all_inner_texts())


def test_reports_and_explorers_work_in_jupyterlab(page, jupyterlab_url):
    page.goto(jupyterlab_url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
    page.get_by_text("$x_$, sample 1: 3 of 3 elements fail").wait_for()
    assert page.locator(".widget-html").first.inner_text().startswith("FAIL")
    tables = page.locator(".jaxref")
    assert tables.nth(1).inner_text().startswith("FAIL")
    assert {SCRIPT, "$x_$"} <= set(tables.first.locator("td").all_inner_texts())

    image = page.locator("img.widget-image").first
    before = image.get_attribute("src")
    page.get_by_role("slider").press("ArrowLeft")
    page.get_by_text("$x_$, sample 0: 0 of 3 elements fail").wait_for()
    page.get_by_label("tensor", exact=True).select_option(index=1)
    page.get_by_text(f"{SCRIPT}, sample 0").wait_for()
    assert image.get_attribute("src") != before
    page.get_by_label("kernel", exact=True).select_option("3")
    page.get_by_text("is float32[1, 2, 2, 1]").wait_for()
    assert image.evaluate("image => image.naturalWidth") > 300
    assert page.evaluate("window.ran") is None
    assert page.locator("mjx-container").count() == 0


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_report_has_a_page_for_any_shape(shape):
    x = np.ones(shape, "float32")
    report = jaxref.check(jaxref.trace(lambda x: ops.relu(x), x), x, x)
    assert ("equal the reference" if x.size else "it is empty") in report.to_html()
    assert "<img" not in report._repr_html_()


def test_a_page_without_a_verdict_gives_the_reason():
    x = np.float32([1e4, 1, -1e4] * 100)
    model = jaxref.trace(lambda x: ops.reduce_sum(x), x)
    report = jaxref.check(model, x, np.float32(96), allow="bf16-accumulator")
    assert "INCONCLUSIVE" in report.to_html()
    assert "output cannot be checked" in report._repr_html_()
