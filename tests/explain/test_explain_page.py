import html
import json
import re

import frcnn
from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import score
from frcnn.explain import explanation
from tests.helpers import scenes, write_voc

ODD = "=</script><img src=x onerror=document.title='run'>"


def explained(trained, folder):
    made = scenes(4, seed=5)
    made["im0"][1].append((html.escape(ODD), (1, 1, 9, 9)))
    write_voc(folder / "odd", folder / "odd", made)
    words = [f"data.root={folder / 'odd'}", "data.val=all"]
    page = frcnn.explain(trained.path, *words, quick=True, out=folder, json=folder / "e.json").read_text()
    return page, json.loads((folder / "e.json").read_text())


def test_the_page_is_one_file_that_keeps_text_as_text(trained, tmp_path):
    page, _ = explained(trained, tmp_path)
    assert page.count("</script>") == 2 and "<img src=x" not in page
    assert set(re.findall(r'(?:src|href)="(data:|.)', page)) == {"#"}
    assert "FreeAnchor" not in page


def test_the_page_counts_look_alikes_and_gives_the_score_without_them(trained, tmp_path, monkeypatch):
    def with_one_look_alike(split, *rest):
        return score(split._replace(similar_ids=frozenset([split.records[0].id])), *rest)

    monkeypatch.setattr(explanation, "score", with_one_look_alike)
    page, report = explained(trained, tmp_path)
    metrics = report["metrics"]
    assert metrics["similar_to_training"] == 1 and metrics["ap_without_similar"] != metrics["ap"]
    assert leak_note(metrics) and leak_note(metrics) in html.unescape(page)
