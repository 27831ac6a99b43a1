from fontTools.ttLib import TTFont

from frcnn.predict import fonts


def test_letters_that_no_font_has_get_the_stand_in(monkeypatch):
    monkeypatch.setattr(fonts, "_installed_fonts", list)
    assert fonts.legible("黑猫 x\n0.92", 12, "[class 3]")[0] == "[class 3] x 0.92"
    assert fonts.legible("кот é", 12, "?")[0] == "кот é"


def test_an_installed_font_with_the_letters_is_used(monkeypatch, tmp_path):
    font, path = TTFont(fonts.DEFAULT_FONT, lazy=True), str(tmp_path / "made.ttf")
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap[ord("犬")] = "X"
    font.save(path)
    monkeypatch.setattr(
        fonts, "_installed_fonts", lambda: [str(tmp_path / "gone.ttf"), fonts.DEFAULT_FONT, path]
    )
    text, found = fonts.legible("犬 0.5", 12, "?")
    assert (text, found.path) == ("犬 0.5", path)
    assert bytes(found.getmask("犬")) == bytes(found.getmask("X"))
