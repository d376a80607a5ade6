"""The library's functions, parsed one at a time."""

from phobos.check import standard_library
from phobos.syntax import make_source, parse_program
from phobos.syntax.library import Functions


def test_the_standard_library_is_what_parsing_it_whole_gives():
    library = standard_library()
    whole = parse_program(library.source)
    assert list(library.functions.items()) == list(whole.functions.items())
    assert not whole.kernels


def test_only_the_function_that_is_asked_for_is_read():
    functions = Functions(make_source("fn broken(x) = $\nfn twice(x) =\n  2 * x\nfn later(x) = $"))
    assert functions["twice"].parameters == ("x",)
    assert functions["twice"] is functions["twice"]
    assert "thrice" not in functions
