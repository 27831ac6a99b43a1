import struct
import zlib
from types import SimpleNamespace

import cv2
import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image, ImageOps

from frcnn.config.input import Input
from frcnn.data.images.decoding import read_header, read_image, record_pixels
from frcnn.data.images.pictures import as_pixels
from frcnn.data.problems import BadFile
from frcnn.utils.errors import UserError
from tests.helpers import paint, scenes, voc_xml, write, write_devkit

SIZE, BOX = (40, 60), (4, 8, 24, 20)
PICTURE = paint(SIZE, [("red", BOX)])
RGB = np.asarray(PICTURE)


def decoded(path):
    header = read_header(str(path))
    pixels = read_image(str(path), header.orientation)
    assert pixels.shape == (header.height, header.width, 3)
    return pixels


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGB", "PNG"),
        ("RGBA", "PNG"),
        ("L", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("1", "PNG"),
        ("RGB", "BMP"),
        ("RGB", "TIFF"),
        ("P", "TIFF"),
        ("1", "TIFF"),
        ("CMYK", "TIFF"),
        ("RGB", "WEBP"),
        ("RGB", "AVIF"),
        ("CMYK", "JPEG"),
        ("L", "JPEG"),
        ("P", "GIF"),
    ],
)
def test_every_kind_of_image_reads_as_rgb_whatever_its_extension(mode, kind, tmp_path):
    path = tmp_path / "图 é.JPG"
    PICTURE.convert(mode).save(path, kind)
    np.testing.assert_allclose(decoded(path), np.asarray(Image.open(path).convert("RGB")), atol=3)


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_files_use_the_range_of_the_bits_that_they_hold(bits, suffix, tmp_path):
    deep = (RGB[..., ::-1] / 255 * (2**bits - 1)).round().astype(np.uint16)
    write(tmp_path / "colour", cv2.imencode(suffix, deep)[1].tobytes())
    write(tmp_path / "grey", cv2.imencode(suffix, deep[..., 2])[1].tobytes())
    np.testing.assert_array_equal(decoded(tmp_path / "colour"), RGB)
    np.testing.assert_array_equal(decoded(tmp_path / "grey"), RGB[..., [0, 0, 0]])


def test_black_ink_on_a_transparent_ground_stays_visible(tmp_path):
    ink = np.zeros((2, 2, 4), np.uint8)
    ink[0, 0, 3] = 255
    Image.fromarray(ink).save(tmp_path / "a.png")
    assert decoded(tmp_path / "a.png")[..., 0].tolist() == [[0, 255], [255, 255]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_as_a_viewer_does(orientation, kind, tmp_path):
    PICTURE.save(tmp_path / "a", kind, exif=exif(orientation), **{"quality": 100} if kind == "AVIF" else {})
    with (tmp_path / "a").open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    np.testing.assert_allclose(decoded(tmp_path / "a"), expected, atol=12)


@pytest.mark.parametrize(
    ("size", "box"), [((60, 40), (20, 4, 32, 24)), (SIZE, BOX), ((0, 0), (20, 4, 32, 24))]
)
def test_boxes_land_on_their_objects_whether_or_not_the_tool_rotated(size, box, tmp_path, load):
    write_devkit(tmp_path, train=scenes(1), val=scenes(1, prefix="v"))
    PICTURE.save(tmp_path / "JPEGImages/im0.png", exif=exif(6))
    write(tmp_path / "Annotations/im0.xml", voc_xml(size, [("red", box)]))
    (record,) = load().splits["train"].records
    rows, columns = np.nonzero(record_pixels(record)[..., 0] > 200)
    assert record.objects.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    np.testing.assert_array_equal(record_pixels(record), as_pixels(record.path, Input()))


def test_labels_drawn_without_the_rotation_are_turned_with_every_kind_of_it(tmp_path, load):
    made = {f"im{orientation}": (SIZE, [("red", BOX)]) for orientation in range(1, 9)}
    write_devkit(tmp_path, train=made, val=scenes(1, prefix="v"))
    for orientation in range(1, 9):
        PICTURE.save(tmp_path / f"JPEGImages/im{orientation}.png", exif=exif(orientation))
    records = load().splits["train"].records
    assert len(records) == 8
    for record in records:
        rows, columns = np.nonzero(as_pixels(record.path, Input())[..., 0] > 200)
        assert record.objects.boxes.tolist() == [
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        ]
        assert record.from_label_frame.inverse().move_boxes(record.objects.boxes).tolist() == [list(BOX)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_file_that_was_cut_short_is_found_before_training(kind, share, tmp_path):
    path = tmp_path / "a"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (90, 90, 3), np.uint8)).save(path, kind)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(UserError, match="unreadable image"):
        as_pixels(path, Input())


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}])
def test_a_jpeg_without_its_end_is_used_unless_it_lacks_labelled_pixels(options, tmp_path, load, capfd):
    write_devkit(tmp_path, train=scenes(1), val=scenes(1, prefix="v"))
    path = tmp_path / "JPEGImages/im0.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8)).save(
        path, "JPEG", **options
    )
    data, whole = path.read_bytes(), decoded(path)

    def cut(length, box):
        write(tmp_path / "Annotations/im0.xml", voc_xml((96, 96), [("red", box)]))
        write(path, data[:length])
        dataset = load()
        assert (str(path), "lacks its end") in [problem[:2] for problem in dataset.problems]
        return record_pixels(dataset.splits["train"].records[0])

    for length in (-1, -2):
        np.testing.assert_allclose(cut(length, (0, 0, 96, 96)), whole, atol=2)
    if "progressive" not in options:
        np.testing.assert_allclose(cut(len(data) * 3 // 4, (0, 0, 96, 40))[:40], whole[:40], atol=2)
    with pytest.raises(UserError, match=r"im0\.png: is cut short, and lacks labelled pixels"):
        cut(len(data) * 3 // 4, (0, 60, 20, 90))
    assert not capfd.readouterr().err


INFRARED = np.random.default_rng(0).integers(0, 256, (*SIZE, 2), np.uint8)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (RGB / 255, {"photometric": "rgb"}),
        (np.float32(RGB / 255), {"photometric": "rgb", "compression": "zlib", "predictor": True}),
        (RGB, {"compression": "zstd", "tile": (16, 16), "bigtiff": True}),
        (RGB * np.uint16(257), {"compression": "lzw", "byteorder": ">"}),
        (np.moveaxis(RGB * np.uint16(257), 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.moveaxis(RGB, 2, 0), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (np.dstack([RGB, INFRARED[..., 0]]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (np.dstack([RGB, INFRARED[..., 0]]), {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (np.dstack([RGB, INFRARED]), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.dstack([RGB, INFRARED]), {}),
        (np.stack([RGB, RGB[::-1]]), {}),
    ],
)
def test_a_tiff_gives_its_first_three_bands_however_they_are_stored(values, options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    np.testing.assert_array_equal(decoded(tmp_path / "a.tif"), RGB)


def test_a_tiff_of_jpeg_tiles_keeps_its_colours(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, compression="jpeg", tile=(32, 32))
    np.testing.assert_allclose(decoded(tmp_path / "a.tif")[14, 14], RGB[14, 14], atol=12)


def test_a_tiff_with_a_damaged_tag_gets_a_message(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(16, 16))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as file:
        file.pages.first.tags["TileLength"].overwrite(0)
    with pytest.raises(BadFile, match="unreadable image"):
        read_header(str(tmp_path / "a.tif"))


def test_an_image_too_large_for_memory_gets_a_message(tmp_path, monkeypatch):
    PICTURE.save(tmp_path / "a.png")
    monkeypatch.setattr(cv2, "imdecode", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(UserError, match=r"a\.png: is too large for this machine's free memory"):
        as_pixels(tmp_path / "a.png", Input())


def test_a_jpeg_with_a_trailer_is_whole(tmp_path):
    PICTURE.save(tmp_path / "a", "JPEG")
    write(tmp_path / "a", (tmp_path / "a").read_bytes() + b"a phone's motion clip")
    assert decoded(tmp_path / "a").shape == RGB.shape


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "cause"),
    [(22_000, "484 megapixels and needs 2.9 GB"), (25_000, "500 megapixels"), (200_000, "500 megapixels")],
)
def test_an_image_over_a_limit_is_refused_from_its_header(side, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * 10**9))
    PICTURE.save(tmp_path / "a", "PNG")
    data = bytearray((tmp_path / "a").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(BadFile, match=cause):
        read_header(str(write(tmp_path / "a", bytes(data))))
