import html
import json
import os
import re
import shutil
import subprocess

import pytest

import frcnn
from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import score
from frcnn.explain import explanation
from frcnn.explain.report import browser_data as explain_data
from tests.helpers import scenes, write_voc

ODD = "=</script><img src=x onerror=document.title='run'>"
PROBE = """<script>onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  const seen = frames.map(({ contentDocument: page, contentWindow: frame }) => {
    const $ = (id) => page.getElementById(id), cards = () => [...$("errors-crops").children];
    const input = new Event("input", { bubbles: true });
    const set = (id, value) => Object.assign($(id), { value }).dispatchEvent(input);
    const at = { counts: $("counts").textContent, cards: cards().length, title: page.title };
    at.overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
    at.adviceTop = $("next").getBoundingClientRect().top / frame.innerHeight;
    set("class", [...$("class").options].find((each) => each.text.startsWith("=")).value);
    at.filtered = cards().map((card) => card.querySelector(".caption").textContent);
    cards()[0].click();
    at.opened = $("viewer").open && $("whole").textContent;
    set("class", ""); set("threshold", $("threshold").max);
    return { ...at, strict: $("counts").textContent };
  });
  document.body.replaceChildren(JSON.stringify(seen));
}</script>"""


def explained(trained, folder):
    made = scenes(4, seed=5)
    made["im0"][1].append((html.escape(ODD), (1, 1, 9, 9)))
    write_voc(folder / "odd", folder / "odd", made)
    words = [f"data.root={folder / 'odd'}", "data.val=all"]
    page = frcnn.explain(trained.path, *words, quick=True, out=folder, json=folder / "e.json").read_text()
    return page, json.loads((folder / "e.json").read_text())


def test_the_page_is_one_file_that_keeps_text_as_text_and_says_what_it_left_out(
    trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(explain_data, "MAX_BYTES", 1)
    page, _ = explained(trained, tmp_path)
    assert page.count("</script>") == 2 and "<img src=x" not in page
    assert set(re.findall(r'(?:src|href)="(data:|.)', page)) == {"data:", "#"}
    assert "leave out the 3 images with the fewest errors" in page


def test_the_page_counts_look_alikes_and_gives_the_score_without_them(trained, tmp_path, monkeypatch):
    def with_one_look_alike(split, *rest):
        return score(split._replace(similar_ids=frozenset([split.records[0].id])), *rest)

    monkeypatch.setattr(explanation, "score", with_one_look_alike)
    page, report = explained(trained, tmp_path)
    metrics = report["metrics"]
    assert metrics["similar_to_training"] == 1 and metrics["ap_without_similar"] != metrics["ap"]
    assert leak_note(metrics) and leak_note(metrics) in html.unescape(page)


def test_the_page_in_a_browser_at_a_laptops_width_and_a_phones(trained, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("there is no Chromium")
    page, report = explained(trained, tmp_path)
    frames = [f'<iframe width={w} height=700 srcdoc="{html.escape(page)}"></iframe>' for w in (1366, 375)]
    (tmp_path / "frames.html").write_text("<meta charset=utf-8>" + "".join(frames) + PROBE, encoding="utf-8")
    flags = ["headless", "no-first-run", f"user-data-dir={tmp_path / 'profile'}", "dump-dom"]
    flags += [
        f"disable-{each}" for each in ("gpu", "quic", "background-networking", "component-update", "sync")
    ]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = [browser, *(f"--{flag}" for flag in flags), (tmp_path / "frames.html").as_uri()]
    output = subprocess.run(words, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    laptop, phone = json.loads(html.unescape(re.search(r"<body>(.*)</body>", output, re.S)[1]))

    found, false = round(9 * report["best_threshold"]["recall"]), len(report["false_positives"])
    for seen in (laptop, phone):
        assert seen["counts"].startswith(f"{found} found, {9 - found} missed, {false} false positives.")
        assert seen["cards"] == 9 - found + false
        assert seen["strict"].startswith("0 found, 9 missed, 0 false positives.")
        assert len(seen["filtered"]) == 1 and ODD in seen["filtered"][0]
        assert seen["opened"].startswith("im0.png") and seen["title"] == "learnt on all"
        assert seen["overflow"] == 0 and seen["adviceTop"] < 0.8
