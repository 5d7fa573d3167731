"""Options and errors, with no processes."""

import copy
import math
import pickle
from dataclasses import FrozenInstanceError, fields, replace
from datetime import timedelta

import pytest

from lightning_ringstrategy import RingOptions, errors
from lightning_ringstrategy.options import Settings, flag, given, non_negative, resolve

DEFAULTS = Settings(
    transport="auto",
    topology="auto",
    interfaces=None,
    port_range=None,
    advertise=None,
    trust_network=False,
    timeout=timedelta(minutes=30),
    peer_timeout=timedelta(seconds=30),
)


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for field in fields(RingOptions):
        monkeypatch.delenv(f"LIGHTNING_RING_{field.name.upper()}", raising=False)


def test_defaults():
    assert given(RingOptions()) == {}
    assert resolve(RingOptions()) == DEFAULTS
    assert list(DEFAULTS.ports) == [0]


def test_a_misspelt_name_gets_a_suggestion_and_the_list():
    with pytest.raises(TypeError, match=r"'trasport'.*mean 'transport'.*timeout, topology, trans"):
        RingOptions(trasport="tcp")


@pytest.mark.parametrize("value", ["udp", "", 1, ["tcp"]])
@pytest.mark.parametrize(
    ("name", "valid"),
    [("transport", "'auto', 'shm', 'tcp'"), ("topology", "'auto', 'ring', 'bidirectional'")],
)
def test_a_bad_choice_names_the_option_and_its_values(name, valid, value):
    with pytest.raises(ValueError, match=f"{name} must be one of {valid}"):
        RingOptions(**{name: value})


@pytest.mark.parametrize(
    "value",
    [0, -1, math.nan, math.inf, 1e10, pytest.param(10**400, id="huge"), True, "soon", timedelta()],
)
def test_a_bad_timeout(value):
    with pytest.raises(ValueError, match=r"timeout must be .* above 0"):
        RingOptions(timeout=value)


@pytest.mark.parametrize("value", [90, 90.0, "90", timedelta(seconds=90)])
def test_forms_of_a_timeout(value):
    assert RingOptions(timeout=value).timeout == timedelta(seconds=90)


@pytest.mark.parametrize(
    ("name", "value", "clean"),
    [
        ("interfaces", "eth0, 10.0.1.7/24,eth0", ("eth0", "10.0.1.0/24")),
        ("interfaces", ["enP1", "FD00::/64"], ("enP1", "fd00::/64")),
        ("port_range", " 29600 - 29700", "29600-29700"),
        ("port_range", 29600, "29600-29600"),
        ("advertise", " node-b.example\r\n", "node-b.example"),
        ("advertise", "[fd00::1]", "fd00::1"),
        ("peer_timeout", "2.5", timedelta(seconds=2.5)),
    ],
)
def test_forms_of_the_network_options(name, value, clean, monkeypatch):
    assert given(replace(RingOptions(**{name: value}))) == {name: clean}
    if isinstance(value, str):
        monkeypatch.setenv(f"LIGHTNING_RING_{name.upper()}", value)
        assert getattr(resolve(RingOptions()), name) == clean


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("interfaces", ["", [], "eth0,", "eth0 eth1", [1], 7, "10.0.0.0/33"]),
        ("port_range", ["", "0-5", "9-8", "1-65536", "1-2-3", "low", True]),
        ("advertise", ["", "a b", "host:80", "10.0.0.0/8", 7]),
    ],
)
def test_bad_network_options(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} "):
            RingOptions(**{name: value})


def test_a_port_range_includes_both_ends():
    assert list(resolve(RingOptions(port_range="7-9")).ports) == [7, 8, 9]


def test_letter_case_does_not_matter():
    options = RingOptions(transport="TCP", topology=" BiDirectional")
    assert given(options) == {"transport": "tcp", "topology": "bidirectional"}


def test_argument_then_parent_then_variable_then_default(monkeypatch):
    monkeypatch.setenv("LIGHTNING_RING_TRANSPORT", "TCP")
    monkeypatch.setenv("LIGHTNING_RING_TOPOLOGY", "")
    monkeypatch.setenv("LIGHTNING_RING_TIMEOUT", "1.5")
    timeout = timedelta(seconds=1.5)
    assert resolve(RingOptions()) == replace(DEFAULTS, transport="tcp", timeout=timeout)
    parent = resolve(RingOptions(transport="auto"))
    assert parent.transport == "auto"
    assert resolve(RingOptions(), parent) == parent
    assert resolve(RingOptions(transport="shm"), parent).transport == "shm"


def test_a_bad_variable_is_named_unless_it_is_overridden(monkeypatch):
    monkeypatch.setenv("LIGHTNING_RING_TRANSPORT", "udp")
    with pytest.raises(ValueError, match=r"LIGHTNING_RING_TRANSPORT must be one of .*'udp'"):
        resolve(RingOptions())
    assert resolve(RingOptions(transport="shm")).transport == "shm"


def test_options_pickle_and_copy_but_do_not_change():
    options = RingOptions(transport="TCP", timeout=5)
    assert pickle.loads(pickle.dumps(options)) == copy.deepcopy(options) == options
    with pytest.raises(FrozenInstanceError):
        options.transport = "udp"


@pytest.mark.parametrize("value", [-1, math.nan, True, "8", None])
def test_non_negative(value):
    assert non_negative("cap", 0) == 0
    with pytest.raises(ValueError, match="cap must be a number >= 0"):
        non_negative("cap", value)


@pytest.mark.parametrize("value", [0, "false", None])
def test_flag(value):
    assert flag("verbose", False) is False
    with pytest.raises(ValueError, match="verbose must be True or False"):
        flag("verbose", value)


@pytest.mark.parametrize("kind", [errors.RingError, *errors.RingError.__subclasses__()])
def test_an_error_keeps_its_ranks_through_pickle(kind):
    error = pickle.loads(pickle.dumps(kind("what happened", [3, 1])))
    assert (type(error), str(error), error.ranks) == (kind, "what happened", (1, 3))
    assert isinstance(error, RuntimeError)
