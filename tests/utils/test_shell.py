import pytest

from frcnn.utils.shell import command_line

WORDS = ["pip", "torch<2.10", r"C:\my runs\a", "a b\\", r"C:\runs", "strides=[4,8]", 3]


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("linux", r"pip 'torch<2.10' 'C:\my runs\a' 'a b\' 'C:\runs' 'strides=[4,8]' 3"),
        ("win32", r'pip "torch<2.10" "C:\my runs\a" "a b\\" C:\runs "strides=[4,8]" 3'),
    ],
)
def test_a_command_is_quoted_for_the_users_shell(platform, expected, monkeypatch):
    monkeypatch.setattr("sys.platform", platform)
    assert command_line(WORDS) == expected
