import json
import struct
import zipfile
import zlib

import pytest

from frcnn.data.dataset import load_for_training
from frcnn.data.discovery.cache import unpacked
from frcnn.utils.errors import UserError
from tests.helpers import as_scenes, coco_document, scenes, settings, write, write_images, write_yolo


class LegacyMember(zipfile.ZipInfo):
    """A member whose name is written in `encoding`, without the UTF-8 flag, as Windows writes it."""

    def _encodeFilenameFlags(self):
        return self.filename.encode(self.encoding), self.flag_bits


def legacy_zip(file, folder, encoding, with_unicode_path=False):
    with zipfile.ZipFile(file, "w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            member = LegacyMember(name := path.relative_to(folder).as_posix())
            member.encoding = encoding
            if with_unicode_path:
                field = struct.pack("<BI", 1, zlib.crc32(name.encode(encoding))) + name.encode()
                member.extra = struct.pack("<HH", 0x7075, len(field)) + field
            archive.writestr(member, path.read_bytes())
    return file


# In cp932, the second byte of 表 and of ソ is a backslash.
@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("gbk", "安全帽"),
        ("cp932", "表ソ写真"),
        ("cp949", "사진"),
        ("cp950", "許功"),
        ("cp866", "фото"),
        ("cp437", "Bär"),
    ],
)
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_the_label_files_show_the_encoding_of_the_names(encoding, word, ensure_ascii, tmp_path, caplog):
    made = scenes(4, prefix=word)
    write_images(tmp_path / "source" / word, made)
    write(tmp_path / "source/labels.json", json.dumps(coco_document(made), ensure_ascii=ensure_ascii))
    file = legacy_zip(tmp_path / "a.zip", tmp_path / "source", encoding)
    assert as_scenes(load_for_training(settings(f"data.root={file}"))) == made
    assert "UTF-8" not in caplog.text


@pytest.mark.parametrize(
    ("encoding", "word", "with_unicode_path"),
    [("gbk", "安全帽", False), ("cp932", "ソ写真", False), ("cp437", "café", False), ("cp949", "사진", True)],
)
def test_an_encoding_that_nothing_in_the_zip_shows_is_guessed_with_a_warning(
    encoding, word, with_unicode_path, tmp_path, caplog
):
    made = scenes(4, prefix=word)
    write_yolo(tmp_path / "source/images", tmp_path / "source/labels", made)
    folder = unpacked(legacy_zip(tmp_path / "a.zip", tmp_path / "source", encoding, with_unicode_path))
    assert {path.stem for path in folder.glob("*/*")} == set(made)
    assert ("not in UTF-8" in caplog.text) != with_unicode_path


def one_member_zip(file, compression):
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("a.txt", "".join(f"{number} {compression}\n" for number in range(300)))
    return bytearray(file.read_bytes())


@pytest.mark.parametrize(
    "compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
@pytest.mark.parametrize("position", [0, 39, 60, 150])
def test_a_damaged_zip_is_reported_as_damaged(compression, position, tmp_path):
    data = one_member_zip(tmp_path / "a.zip", compression)
    data[position : position + 8] = b"\xff" * 8
    with pytest.raises(UserError, match=r"a\.zip cannot be unpacked, because it is damaged"):
        unpacked(write(tmp_path / "a.zip", data))


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "password"), (10, 9, "compression method")])
def test_an_encrypted_or_deflate64_zip_says_to_unpack_it(offset, value, cause, tmp_path):
    data = one_member_zip(tmp_path / "a.zip", zipfile.ZIP_DEFLATED)
    data[data.index(b"PK\1\2") + offset] = value  # the flags or the method, in the central directory
    with pytest.raises(UserError, match=f"{cause}. Unpack it yourself"):
        unpacked(write(tmp_path / "a.zip", data))
