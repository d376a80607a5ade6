"""A file's bytes become the text that was saved, however short it is."""

import codecs

import pytest

from phobos.syntax import make_source, parse_program

PROGRAMS = ["kernel k(){}", "fn f(x) = x\n", "kernel k(X:tensor<f32>[4]){X[:]*=-(X[:]-1.)/(X[:]+2.)}\n"]
COMMENTS = [
    "",
    "//\u00e9\n",
    "// caf\u00e9\n",
    "// \u201cx\u201d \u2013 5 \u00b5s\n",
    "// coding: cp1251, Gr\u00f6\u00dfe\n",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_tiny_files_decode_exactly(encoding):
    texts = ["", *(comment + program + end for comment in COMMENTS for program in PROGRAMS for end in ("", " "))]
    assert [make_source(text.encode(encoding)).text for text in texts] == texts


def test_big_endian_utf_16_may_have_a_mark():
    assert make_source(codecs.BOM_UTF16_BE + PROGRAMS[0].encode("utf-16-be")).text == PROGRAMS[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_late_in_a_long_file_decodes(encoding):
    text = "fn f(x) = x\n" * 60_000 + "// caf\u00e9\n"
    assert make_source(text.encode(encoding)).text == text


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk"])
def test_a_comment_in_another_code_page_does_no_harm(encoding):
    data = f"// \u884c\u5217\u3001\u3002\n{PROGRAMS[2]}".encode(encoding)
    assert list(parse_program(make_source(data)).kernels) == ["k"]
