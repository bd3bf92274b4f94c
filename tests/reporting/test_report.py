import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import standins
from tooltune.reporting.charts import line_chart

MARKUP = "</pre><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
def page(cli):
    """Two runs on the same BFCL items: one writes markup, and one always declines."""
    for name, text in {"markup": MARKUP, "silent": "[]"}.items():
        with standins.chat_endpoint(lambda *_, text=text: standins.completion(text)) as url:
            cli(
                "eval",
                f"eval.endpoint.url={url}",
                "eval.categories=[multiple,irrelevance]",
                "eval.limit=10",
                f"output_dir={name}",
            )
    cli("report", "markup", "silent", "-o", "both.html")
    return Path("both.html").resolve()


def test_the_page_compares_runs_and_loads_nothing(page):
    text = page.read_text()
    assert "BFCL V4, test split" in text and "100.0 (72–100)" in text and "+100.0 (+57 to +100)" in text
    assert "<img" not in text and not re.search(r"https?://(?!127)|<link", text.partition('id="failures"')[0])


def test_in_a_browser_output_stays_text_and_the_filters_work(page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium on the PATH")
    probe = "form.elements.error.value = 'no call'; form.dispatchEvent(new Event('input'));"
    page.write_text(page.read_text() + f"<script>{probe}</script>")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *flags.split(), *root, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>tooltune report</title>" in dom and "&lt;script&gt;document.title" in dom
    assert "10 of 30 shown" in dom and dom.count('hidden=""') == 20


def test_a_folder_from_a_newer_release_is_refused(cli):
    Path("run").mkdir()
    assert "not a run folder" in cli("report", "run", code=2).err
    Path("run/metrics.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade tooltune" in cli("report", "run", code=2).err


@pytest.mark.parametrize(
    ("line", "top", "ticks"),
    [
        ([(0, 1.37), (113, 0.2)], None, "0 0.5 1 1.5 0 50 100"),
        ([(0, 3), (2, 87)], 100, "0 20 40 60 80 100 0 1 2"),
        ([(1, 0.003), (23, float("nan"))], None, "0 0.001 0.002 0.003 0 5 10 15 20"),
    ],
)
def test_the_axes_have_round_ticks(line, top, ticks):
    assert re.findall(r">([\d.]+)</text>", line_chart({"a": line}, "step", top)) == ticks.split()
