import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from frcnn.data.images import read_header, read_image, record_pixels
from frcnn.data.problems import BadFile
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
        ("RGB", "WEBP"),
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


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_as_a_viewer_does(orientation, kind, tmp_path):
    PICTURE.save(tmp_path / "a", kind, exif=exif(orientation))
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


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_file_that_was_cut_short_is_found_before_training(kind, share, tmp_path):
    path = tmp_path / "a"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (90, 90, 3), np.uint8)).save(path, kind)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(BadFile, match="unreadable image"):
        read_header(str(path))


def test_a_jpeg_with_a_trailer_is_whole(tmp_path):
    PICTURE.save(tmp_path / "a", "JPEG")
    write(tmp_path / "a", (tmp_path / "a").read_bytes() + b"a phone's motion clip")
    assert decoded(tmp_path / "a").shape == RGB.shape


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [25_000, 200_000])
def test_an_image_over_the_limit_is_refused_from_its_header(side, tmp_path):
    PICTURE.save(tmp_path / "a", "PNG")
    data = bytearray((tmp_path / "a").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(BadFile, match="500 megapixels"):
        read_header(str(write(tmp_path / "a", bytes(data))))
