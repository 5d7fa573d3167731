"""The command line of `run`, host lists and host files."""

import pytest

from lightning_ringstrategy.cli.main import main
from lightning_ringstrategy.cli.run.arguments import parse_request


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()


def hosts(*words):
    return [(host.destination, host.ranks) for host in parse_request([*words, "train.py"]).hosts]


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as caught:
        main(["run", *words])
    assert caught.value.code == 2
    return capsys.readouterr().err


def test_a_list_has_users_addresses_and_counts():
    text = "a, ann@b.local:2,10.0.0.3:12,fd00::4,[fd00::5]:3,bob@[fe80::1%eth0],a:2"
    assert hosts("--hosts", text) == [
        ("a", 3),
        ("ann@b.local", 2),
        ("10.0.0.3", 12),
        ("fd00::4", 1),
        ("fd00::5", 3),
        ("bob@fe80::1%eth0", 1),
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"a\nb:2\nc",
        b"\xef\xbb\xbfa\r\nb:2\r\n\r\nc\r\n",
        "# Zoë's laptops\r a  # the fast one\r\tb : 2\rc\u00a0\r#d\r".encode(),
        b"a slots=1\nb slots=2\nc\n",
        b"a\nb\nb\nc\n",
        b"a, b:2,\nc\n",
    ],
)
def test_a_host_file_is_read_however_it_was_saved(content, tmp_path):
    (tmp_path / "hosts").write_bytes(content)
    assert hosts("--hostfile", "hosts") == [("a", 1), ("b", 2), ("c", 1)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a\n\nb 2\n", "hosts, line 3: 'b 2' is not a host"),
        (b"a\n-v\n", "line 2: '-v' is not a host"),
        (b"# a\n", "names no host"),
        ("a\n".encode("utf-16"), "not UTF-8"),
        (None, "cannot read the host file hosts: No such file"),
    ],
)
def test_a_bad_host_file_is_refused_by_line(content, words, tmp_path, capsys):
    if content:
        (tmp_path / "hosts").write_bytes(content)
    assert words in refusal(capsys, "--hostfile", "hosts", "train.py")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--hosts=-v train.py", "cannot start with '-'"),
        ("--hosts=a,ann@-v train.py", "'ann@-v' is not a host"),
        ("--hosts=a;b train.py", "'a;b' is not a host"),
        ("--hosts=a,,b train.py", "'' is not a host"),
        ("--hosts=a:0 train.py", "from 1 to 256"),
        ("--hosts=a:2222 train.py", "A port belongs in ~/.ssh/config"),
        ("train.py", "either hosts or a host file"),
        ("--hosts a --hostfile b train.py", "either hosts or a host file"),
        ("--hosts a", "name a script"),
        ("--hosts a python train.py", "no script 'python'"),
        ("--hosts a --ssh= train.py", "ssh must be a command"),
        ("--hosts a --env NO_SUCH_VARIABLE train.py", "a variable that is set here"),
        ("--hosts a --env LIGHTNING_RING_PEER_TIMEOUT=soon train.py", "peer_timeout must be"),
        ("--host a train.py", "unrecognized arguments: --host"),
    ],
)
def test_a_bad_command_line_is_refused_by_name(line, words, capsys):
    assert words in refusal(capsys, *line.split())


def test_all_after_the_script_is_the_scripts():
    theirs = ["--hosts", "x", "--", "-h", "-m", ""]
    for program in ["train.py"], ["-m", "train"]:
        assert parse_request(["--hosts", "a", *program, *theirs]).arguments == program + theirs


def test_the_rings_variables_are_passed_on_but_not_those_of_one_host(monkeypatch):
    for name in "TOPOLOGY", "ADVERTISE", "SECRET":
        monkeypatch.setenv(f"LIGHTNING_RING_{name}", "ring")
    monkeypatch.setenv("ASKED", "1")
    monkeypatch.setenv("PRIVATE", "2")
    words = ["--hosts", "a", "--env", "ASKED", "--env", "GIVEN=a=b", "train.py"]
    variables = parse_request(words).variables
    expected = {"LIGHTNING_RING_TOPOLOGY": "ring", "ASKED": "1", "GIVEN": "a=b"}
    assert variables.items() >= expected.items()
    assert not variables.keys() & {"PRIVATE", "LIGHTNING_RING_ADVERTISE", "LIGHTNING_RING_SECRET"}
