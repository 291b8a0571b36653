"""vars.* and ${calc:...}."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.cli.compose import compose_config
from launcher.cli.hydra.calc import calc
from launcher.errors import ConfigError


@pytest.mark.parametrize(
    "formula", ["${vars.width}//64", "max(1, ${vars.width} // 64)", "'(${model.hidden_size})/64'"]
)
def test_a_shape_follows_one_width(formula):
    shape = ["model.hidden_size=${vars.width}", f"model.num_heads=${{calc:{formula}}}"]
    config = compose_config(["vars.width=128", *shape])
    assert (config.model.hidden_size, config.model.num_heads) == (128, 2)
    assert config.vars == {"width": 128}


def test_a_variable_that_nothing_refers_to_is_refused():
    with pytest.raises(ConfigError, match=r"vars.widht: no key refers .* Did you mean vars.width"):
        compose_config(["experiment=ladder", "vars.widht=128"])


FORMULAS = st.recursive(
    st.integers(1, 999).map(str) | st.floats(0.5, 99).map(repr),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "*", "/"]), inner)
        | st.builds("({} {} 7)".format, inner, st.sampled_from(["//", "%"])).map("({} + 1)".format)
        | st.builds("max({}, -{})".format, inner, inner)
    ),
    max_leaves=8,
)


@given(FORMULAS)
def test_it_calculates_as_python_does(formula):
    assert repr(calc(formula)) == repr(eval(formula))


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "width * 2",
        "9**9**9",
        "1/0",
        "'a' * 9",
        "1 +",
        "",
        "1e308*10",
        "(-1)**.5",
        "-" * 600 + "1",
        "True",
    ],
)
def test_anything_else_gets_a_short_error(text):
    with pytest.raises(ValueError, match="calc cannot work out"):
        calc(text)
