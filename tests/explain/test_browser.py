"""Pressing every control of the report in a browser, and comparing the counts with the crops and the JSON."""

import csv
import html
import json
import re
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from playwright.sync_api import Page, sync_playwright

import frcnn
from frcnn.explain.report import browser_images
from tests.drawn_shapes import box_of, mask_scenes, rotated_scenes, write_images, write_shapes
from tests.explain.browser import find_browser
from tests.helpers import scenes, voc_xml, write, write_voc

ODD = "=</script><img src=x onerror=document.title='run'>"
OFFLINE = [
    f"--disable-{each}" for each in ("gpu", "quic", "background-networking", "component-update", "sync")
]


class Report(NamedTuple):
    """A report that is open in the browser."""

    page: Page
    json: dict

    def text(self, selector):
        return self.page.text_content(selector)

    def call(self, helper, argument=None):
        """Call a helper of in_page.js."""
        return self.page.evaluate(f"(argument) => inPage.{helper}(argument)", argument)

    def numbers(self, selector):
        return self.call("numbers", [selector])[0]

    def captions(self, gallery="errors"):
        return checked_captions(self.call("gallery", gallery))

    def errors(self):
        return checked_errors(self.call("gallery", "errors"))

    def each_option(self, menu, gallery, check):
        return {value: check(seen) for value, seen in self.call("eachOption", [menu, gallery])}

    def view(self):
        return [float(each) for each in self.page.get_attribute("#stage svg", "viewBox").split()]


def checked_captions(gallery):
    """Check that a gallery has as many crops as its counts say, and return their captions."""
    assert len(gallery["captions"]) == sum(gallery["counts"])
    return gallery["captions"]


def checked_errors(gallery):
    """Check each count of errors against the crops, and return the captions of the misses and of the rest."""
    missed, false = (
        [each for each in gallery["captions"] if each.startswith(kind)] for kind in ("Missed", "False")
    )
    assert gallery["counts"] == [len(missed), len(false)] and sum(gallery["byKind"]) == len(false)
    return missed, false


def badly_labelled_boxes(root):
    """Some images have a wrong class, a missing label, a loose box, or a label on the background."""
    made = scenes(15, seed=5)
    write_voc(root, root, made)
    for number, (name, (size, [(kind, (x1, y1, x2, y2)), second])) in enumerate(made.items()):
        changed = [
            [(kind, (x1, y1, x2, y2))],
            [(second[0], (x1, y1, x2, y2))],
            [],
            [(kind, (x1, y1, x1 + (x2 - x1) // 3, y2))],
            [(kind, (x1, y1, x2, y2)), (html.escape(ODD), (0, 0, 4, 12))],
        ][number % 5]
        write(root / f"{name}.xml", voc_xml(size, [*changed, second], f"{name}.png"))
    return [f"data.root={root}", "data.val=all"]


def poorly_shaped(root, task):
    """In half of the images, the labels have the right upright boxes, but other shapes than the pixels."""

    def other_shape(shape):
        x1, y1, x2, y2 = box_of(shape)
        if task == "rotated":
            return (shape * (-1, 1) + (x1 + x2, 0))[::-1]
        corner = np.zeros_like(shape)
        corner[y1:y2, x1] = corner[y1, x1:x2] = True
        return corner

    made = {"masks": mask_scenes, "rotated": rotated_scenes}[task](6, seed=3, prefix="new")
    poor = {
        image: (size, [(name, other_shape(each)) for name, each in own])
        for image, (size, own) in list(made.items())[:3]
    }
    write_shapes(root, val=made | poor)
    write_images(root / "val", made)
    return [f"data.root={root}", "data.train=null", "data.val=val"]


@pytest.fixture(scope="module")
def tab():
    """The one browser tab that all tests share."""
    with sync_playwright() as playwright:
        path = find_browser(playwright) or pytest.skip("there is no Chromium for the report's browser tests")
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        page = browser.new_page(viewport={"width": 900, "height": 600})
        page.add_init_script(path=Path(__file__).with_name("in_page.js"))
        yield page


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    """A function that writes a report once, and returns its folder."""

    @cache
    def write_report(name):
        folder, options = tmp_path_factory.mktemp(name), {"quick": name not in ("advice", "no_advice")}
        if name in ("masks", "rotated"):
            run, words = request.getfixturevalue(f"trained_{name}"), poorly_shaped(folder / "data", name)
            options["against"] = request.getfixturevalue("trained").path if name == "masks" else run.path
        else:
            run, words = request.getfixturevalue("trained"), badly_labelled_boxes(folder / "data")
        if name == "advice":
            words.append("detection.max_detections=1")
            options["against"] = run.path
        with pytest.MonkeyPatch.context() as patch:
            if name == "no_advice":
                patch.setattr("frcnn.explain.advice.MIN_GAIN", 1)
                patch.setattr(browser_images, "MAX_BYTES", 8000)
            frcnn.explain(run.path, *words, out=folder, json=folder / "e.json", **options)
        return folder

    return write_report


@pytest.fixture
def opened(tab, written):
    """A function that opens a report as if for the first time. An error in its script fails the test."""
    failures = []

    def note(error):
        failures.append(error)

    def open_report(name):
        tab.goto((written(name) / "report.html").as_uri())
        return Report(tab, json.loads((written(name) / "e.json").read_text()))

    tab.on("pageerror", note)
    yield open_report
    tab.evaluate("() => { localStorage.clear(); sessionStorage.clear(); }")
    tab.remove_listener("pageerror", note)
    assert failures == []


def assert_sections_agree(report):
    """Check that the totals, the funnel, its tables and the confusion matrix count the same errors."""
    totals = [f"#totals [data-total={key}]" for key in ("found", "missed", "false")]
    (found,), (missed,), (false,) = report.call("numbers", totals)
    expected_sums = {
        "#funnel-table tr:last-child .left-count": found,
        ".lost-count": missed,
        **{f"[data-by={by}] [data-step]": missed for by in ("label", "size", "ratio")},
        ".correct": found,
        "[data-column=missed]": missed,
        "[data-column=undetected], [data-total=confused]": missed,
        "[data-row=false] td": false,
        "#errors-count": missed + false,
    }
    assert list(map(sum, report.call("numbers", list(expected_sums)))) == list(expected_sums.values())
    assert found + missed == report.json["objects"]
    return found, missed, false


def assert_counts_are_the_jsons_and_link_to_as_many_crops(report):
    figures = report.json
    totals = figures["found"], len(figures["missed"]), len(figures["false_positives"])
    assert assert_sections_agree(report) == totals and totals[1] > 0
    assert report.call("numbers", [".lost-count", "#kind-counts b", "#confusion-table td:not(.total)"]) == [
        list(figures["lost"].values()),
        list(figures["false_positive_counts"].values()),
        np.ravel(figures["confusion"])[:-1].tolist(),
    ]
    recall = f"{figures['best_threshold']['recall']:.1%}"
    assert report.text("[data-total=recall]") == recall and f"Recall is {recall}" in report.text(
        "#best-threshold"
    )
    links = report.call("eachLink")
    assert len(links) > len(figures["lost"])
    assert all(count == sum(map(len, checked_errors(gallery))) for count, gallery in links)
    report.page.click("#clear-filters")


def test_the_counts_follow_the_slider_and_every_filter(opened):
    report = opened("quick")
    assert_counts_are_the_jsons_and_link_to_as_many_crops(report)
    page, at_best = report.page, assert_sections_agree(report)

    page.press("#threshold", "End")
    assert assert_sections_agree(report) == (0, report.json["objects"], 0)
    assert page.locator("#errors-crops .card").count() == 24 < report.json["objects"]
    page.click("#errors-more")
    assert page.locator("#errors-crops .card").count() == report.json["objects"] and page.is_hidden(
        "#errors-more"
    )
    page.press("#threshold", "Home")
    found, missed, false = assert_sections_agree(report)
    assert found == report.json["metrics"]["true_positives"] and false > at_best[2]

    for menu in ("#label", "#size", "#ratio", "#kind"):
        counts = {
            value: list(map(len, both))
            for value, both in report.each_option(menu, "errors", checked_errors).items()
        }
        parts = [each for value, each in counts.items() if value not in ("", "missed", "false")]
        assert np.sum(parts, axis=0).tolist() == counts[""] == [missed, false]

    page.select_option("#kind", "false")
    page.select_option("#label", label="red")
    _, of_red = report.errors()
    assert of_red and all("Detected: red" in each for each in of_red)
    page.fill("#score-limit", "30")
    limit = float(report.text("#score-limit-value"))
    assert report.errors() == ([], [each for each in of_red if score_in(each) < limit]) != ([], of_red)
    page.click("#clear-filters")
    page.click("#reset-threshold")
    assert assert_sections_agree(report) == at_best and page.is_disabled("#reset-threshold")


def score_in(caption):
    return float(re.search(r"Detected: .* (\d\.\d+)\.", caption)[1])


def test_a_miss_shows_the_detection_that_its_caption_is_about(opened):
    report = opened("quick")
    report.page.fill("#threshold", "99")
    threshold = float(report.text("[data-total=threshold]"))
    report.page.click("#funnel-table th >> text=Score threshold")
    missed, _ = report.errors()
    assert len(missed) == report.numbers(".lost-count")[-1] > 0 and report.page.url.endswith("#errors")
    for caption in missed:
        assert score_in(caption) <= threshold and re.match(r"Missed: (\w+)\..* Detected: \1 ", caption)

    report.page.click("#largest-loss a[data-kind]")  # this link counts at the best threshold
    assert len(report.errors()[0]) == report.json["largest_loss"]["objects"]
    report.page.select_option("#kind", "missed:class")
    missed, _ = report.errors()
    assert missed and not any(re.match(r"Missed: (\w+)\..* Detected: \1 ", each) for each in missed)


def test_the_viewer_by_mouse_and_by_keyboard(opened):
    report = opened("quick")
    page, captions = report.page, report.captions()
    page.click("#errors-crops .crop")
    assert report.text("#viewer-caption") == captions[0] and page.is_disabled("#previous")
    assert "Label, with its class" in report.text("#viewer-key")
    drawn, names = page.locator("#stage g"), page.locator("#stage text:visible")
    assert (
        page.locator("#stage text").count()
        == drawn.count()
        >= names.count()
        > page.locator("#stage g:not(.context)").count()
    )
    assert {each.split()[0] for each in names.all_text_contents()} <= {"red", "green", "blue", ODD.split()[0]}

    keys = {
        "#next": "ArrowRight",
        "#previous": "ArrowLeft",
        "#zoom-in": "+",
        "#zoom-out": "-",
        "#zoom-object": "z",
    }
    keys |= {"#zoom-whole": "0", "#show-names": "n", "#show-context": "o", "#close": "Escape"}
    for press in (partial(page.click, force=True), lambda control: page.keyboard.press(keys[control])):
        press("#next")
        assert (report.text("#viewer-caption"), report.numbers("#position")) == (
            captions[1],
            [2, len(captions)],
        )
        press("#previous")
        whole = report.view()
        press("#zoom-in")
        assert report.view()[2] == pytest.approx(whole[2] / 1.6)
        press("#zoom-out")
        assert report.view() == whole
        press("#zoom-object")
        assert report.view()[2] < whole[2]
        press("#zoom-whole")
        assert report.view() == whole
        press("#show-context")
        assert 0 < names.count() < drawn.count()
        press("#show-names")
        assert names.count() == 0
        press("#show-context")
        press("#show-names")
        press("#close")
        assert page.is_hidden("#viewer")
        page.click("#errors-crops .crop")

    page.hover("#stage")
    for _ in range(4):
        page.mouse.wheel(0, -200)
    page.wait_for_function("() => viewer.zoom.factor > 6")
    left = report.view()[0]
    page.keyboard.press("Shift+ArrowRight")
    assert report.view()[0] > left and report.numbers("#position")[0] == 1
    page.mouse.down()
    page.mouse.move(870, 300)
    page.mouse.up()
    assert report.view()[0] < left and page.is_visible("#viewer")
    page.mouse.click(2, 2)
    assert page.is_hidden("#viewer")


def test_suspects_are_filtered_marked_and_saved_and_going_back_restores_the_page(opened, written):
    report = opened("quick")
    page, suspects = report.page, report.json["suspect_labels"]
    for menu in ("#suspect-kind", "#suspect-label", "#suspect-split"):
        *parts, whole = report.each_option(menu, "suspects", checked_captions).values()
        assert sum(map(len, parts)) == len(whole) == len(suspects) > 3

    assert page.is_disabled("#save-marks")
    cards = page.locator("#suspects-crops .card")
    cards.nth(0).locator(".right").click()
    cards.nth(1).locator(".crop").click()
    for key in ("w", "ArrowRight", "r", "r", "ArrowRight"):  # the second "r" removes the mark
        page.keyboard.press(key)
    page.click("#viewer .wrong")
    page.click("#close")

    page.select_option("#kind", "false")
    page.fill("#threshold", "10")
    before = report.errors()
    page.goto((written("quick") / "e.json").as_uri())
    page.go_back()
    assert (page.input_value("#kind"), page.input_value("#threshold"), report.errors()) == (
        "false",
        "10",
        before,
    )
    assert report.numbers("#marks-count") == [2, 1] and page.locator(".card [aria-pressed=true]").count() == 3

    with page.expect_download() as download:
        page.click("#save-marks")
    saved, listed = (
        list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
        for path in (download.value.path(), written("quick") / "suspect_labels.csv")
    )
    assert saved == [listed[i] | {"verdict": mark} for i, mark in ((0, "right"), (1, "wrong"), (3, "wrong"))]


def test_advice_and_a_comparison(opened):
    report = opened("advice")
    assert_counts_are_the_jsons_and_link_to_as_many_crops(report)
    page, against = report.page, report.json["against"]
    assert report.text("#advice pre") == report.json["advice"][0]["command"]
    assert page.locator("#advice li:has(.tag)").count() == page.locator("#advice pre").count()
    intervals = page.locator("#trials-table td:nth-child(2)").all_text_contents()
    assert intervals == [
        "{:+z.1f} to {:+z.1f}".format(*np.multiply(each["interval"], 100)) for each in report.json["trials"]
    ]

    assert report.text("#against") == "Comparison with learnt"
    assert f"{-100 * against['difference']:.1f} points lower than that of learnt" in report.text(
        "#against + p"
    )
    crops = report.each_option("#change", "changes", checked_captions)
    assert [len(crops[name]) for name in ("gained", "lost")] == [len(against["gained"]), len(against["lost"])]
    *by_class, whole = report.each_option("#change-label", "changes", checked_captions).values()
    assert sum(map(len, by_class)) == len(whole) == len(against["gained"]) + len(against["lost"])
    page.select_option("#change", "lost")
    assert page.locator("#changes-crops g.other").count() == len(against["lost"]) > 0
    page.click("#changes-crops .crop")
    assert page.is_visible("#key-other") and all(
        page.locator(f"#stage g.{role}").count() for role in ("label", "detection", "other")
    )


def test_a_page_without_advice_or_room_for_every_image_on_a_laptop_and_a_phone(opened):
    report = opened("no_advice")
    page, (_, missed, false) = report.page, assert_sections_agree(report)
    assert report.json["trials"] and "No other settings clearly raised AP" in report.text("#advice")
    crops = len(report.call("gallery", "errors")["captions"])
    assert (
        report.numbers("#errors-shown") == [crops, crops, missed + false - crops]
        and 0 < crops < missed + false
    )
    assert "too few to score" in report.text("#rare") and page.title() == "learnt on all"

    links = page.locator("a").evaluate_all("all => all.map((a) => document.querySelector(a.hash) !== null)")
    assert links and all(links)
    for summary in page.locator("summary").all():
        summary.click()
    assert page.locator("details table:visible").count() == page.locator("details").count() == 4
    for width in (375, 900):
        page.set_viewport_size({"width": width, "height": 600})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(
    ("name", "step", "ap"), [("masks", "mask", "mask"), ("rotated", "rotated_box", "rotated")]
)
def test_a_task_leads_with_its_own_ap_and_draws_its_shapes(name, step, ap, opened):
    report = opened(name)
    assert_counts_are_the_jsons_and_link_to_as_many_crops(report)
    page, figures = report
    assert report.text("#quality .big") == f"{ap} AP {figures['metrics'][f'{ap}_ap']:.1%}"
    assert figures["best_threshold"]["score"] == figures["metrics"][f"{ap}_threshold"]
    assert figures["against"]["metric"] == (
        "AP" if name == "masks" else "rotated AP"
    )  # "learnt" has only boxes

    page.press("#threshold", "Home")
    page.click("#funnel-table tbody tr:last-child th a")
    assert list(figures["lost"])[-1] == step and len(report.errors()[0]) >= 1
    page.click("#errors-crops .crop")
    for role in ("label", "detection"):
        subject = page.locator(f"#stage g.{role}:not(.context)")
        assert (subject.locator("path").count(), subject.locator("rect").count()) == (1, name == "masks")
