"""The shipped config groups, as the recipe and a user's own app compose them."""

import inspect
from itertools import groupby, zip_longest

import pytest
from harness import releases
from harness.programs import ROOT, train_user_app
from hydra import compose, initialize_config_dir
from hydra.errors import ConfigCompositionException, HydraException
from hydra.utils import instantiate
from lightning.pytorch.strategies import DDPStrategy
from omegaconf import OmegaConf

from lightning_ringstrategy import RingOptions, RingStrategy
from lightning_ringstrategy.options import TOPOLOGIES, TRANSPORTS

DEFAULTS = {
    "_target_": "lightning_ringstrategy.RingStrategy",
    "bucket_cap_mb": 25,
    "transport": None,
    "topology": None,
    "interfaces": None,
    "port_range": None,
    "advertise": None,
    "trust_network": None,
    "compression": None,
    "loss_aggregation": "mean",
    "batch_shares": None,
    "min_ranks": None,
    "timeout": None,
    "peer_timeout": None,
    "verify_every": 100,
    "keep_freed_memory": True,
    "broadcast_buffers": True,
    "shard_optimizer": False,
    "log_stats": False,
    "trace_path": None,
}

# Group, choice, and the option and value that it stands for.
CHOICES = [
    ("bucket", "per_tensor", "bucket_cap_mb", 0),
    ("bucket", "small", "bucket_cap_mb", 1),
    ("bucket", "large", "bucket_cap_mb", 100),
    *(("transport", name, "transport", name) for name in TRANSPORTS),
    *(("topology", name, "topology", name) for name in TOPOLOGIES),
    ("interfaces", "two_cables", "interfaces", ["eth0", "eth1"]),
    *(("compression", name, "compression", name) for name in ("bf16", "fp16", "int8", "int4")),
    ("aggregation", "mean", "loss_aggregation", "mean"),
]
# Composing is slow, so the short suite takes a choice from each group at once.
_GROUPS = [list(choices) for _, choices in groupby(CHOICES, key=lambda choice: choice[0])]
SELECTIONS = [
    *(list(filter(None, choices)) for choices in zip_longest(*_GROUPS)),
    *(pytest.param([choice], marks=pytest.mark.long) for choice in CHOICES),
]


@pytest.fixture(params=["examples/gpt", "tests/harness/user_app"])
def app(request):
    return ROOT / request.param


def composed(folder, *overrides):
    with initialize_config_dir(str(folder), version_base="1.3"):
        return compose("config", list(overrides))


def write_app(folder, *defaults):
    (folder / "config.yaml").write_text(
        f"defaults: [{', '.join(defaults)}, _self_]\n"
        "hydra: {searchpath: [pkg://lightning_ringstrategy.conf]}\n"
    )


def check_override(folder, form, choices):
    config = composed(folder, *(form.format(*choice) for choice in choices)).trainer.strategy
    assert config == DEFAULTS | {option: value for _, _, option, value in choices}
    assert isinstance(instantiate(config), RingStrategy)


def test_the_config_holds_every_option_at_its_default(app):
    options = {
        name: parameter.default
        for name, parameter in inspect.signature(RingStrategy).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
        and name not in ("process_group_backend", "start_method")  # DDPStrategy's own
    }
    assert composed(app).trainer.strategy == DEFAULTS
    assert options | {"_target_": "lightning_ringstrategy.RingStrategy"} == DEFAULTS


@pytest.mark.parametrize("choices", SELECTIONS)
def test_both_forms_of_override_set_only_their_options(app, choices):
    for form in ["strategy/{0}={1}", "strategy.{2}={3}"]:
        check_override(app, form, choices)


@pytest.mark.parametrize(("text", "value"), [("auto", "auto"), ("[3,1.5]", (3, 1.5))])
def test_batch_shares_reach_the_strategy(text, value):
    config = composed(ROOT / "tests/harness/user_app", f"strategy.batch_shares={text}")
    assert instantiate(config.trainer.strategy)._settings.batch_shares == value


def test_the_network_options_reach_the_strategy(app):
    overrides = "interfaces=[en1,10.0.2.0/24]", "port_range=29600-29700", "peer_timeout=5"
    config = composed(app, *(f"strategy.{override}" for override in overrides))
    assert instantiate(config.trainer.strategy)._options == RingOptions(
        interfaces=["en1", "10.0.2.0/24"], port_range="29600-29700", peer_timeout=5
    )


def test_a_value_wins_over_a_group(app):
    config = composed(app, "strategy.bucket_cap_mb=8", "strategy/bucket=large")
    assert config.trainer.strategy.bucket_cap_mb == 8


def test_ddp_is_stock_ddp(app):
    assert type(instantiate(composed(app, "strategy=ddp").trainer.strategy)) is DDPStrategy


@pytest.mark.parametrize(
    "overrides",
    [
        ["strategy/transport=udp"],
        ["strategy.transprot=tcp"],
        ["strategy=ddp", "strategy/transport=tcp"],
        ["strategy=ddp", "strategy.transport=tcp"],
    ],
)
def test_an_override_that_cannot_apply_is_refused(app, overrides):
    with pytest.raises(ConfigCompositionException, match="transp"):
        composed(app, *overrides)


def test_a_bad_value_names_the_option(app):
    with pytest.raises(releases.instantiating(ValueError), match="transport must be one of"):
        instantiate(composed(app, "strategy.transport=udp").trainer.strategy)


def test_a_url_is_not_taken_for_a_local_path(app):
    with pytest.raises(
        releases.instantiating(ValueError), match="trace_path must be a path on rank 0's host"
    ):
        instantiate(composed(app, "strategy.trace_path=s3://bucket/trace.json").trainer.strategy)


def test_a_user_adds_a_choice_to_a_group(tmp_path):
    write_app(tmp_path, "{strategy: ring}")
    (tmp_path / "strategy/bucket").mkdir(parents=True)
    (tmp_path / "strategy/bucket/mine.yaml").write_text("# @package strategy\nbucket_cap_mb: 7\n")
    assert composed(tmp_path, "strategy/bucket=mine").strategy == DEFAULTS | {"bucket_cap_mb": 7}


@pytest.mark.parametrize("choices", SELECTIONS)
def test_mounted_elsewhere_no_value_is_dropped(tmp_path, choices):
    write_app(tmp_path, "{strategy@trainer.strategy: ring}")
    for form in [
        "strategy/{0}@trainer.strategy.{0}={1}",
        "trainer.strategy.{2}={3}",
        "strategy.{2}={3}",
    ]:
        check_override(tmp_path, form, choices)
    group, choice, *_ = choices[-1]
    with pytest.raises(ConfigCompositionException, match=f"Did you mean .*{group}@trainer"):
        composed(tmp_path, f"strategy/{group}={choice}")


@pytest.mark.parametrize("first", ["strategy", "strategy@first"])
def test_a_second_mount_is_refused(tmp_path, first):
    write_app(tmp_path, f"{{{first}: ring}}", "{strategy@second: ring}")
    with pytest.raises(ConfigCompositionException, match="more than once"):
        composed(tmp_path)


@pytest.fixture(params=["top", "mounted"])
def template(request, tmp_path):
    """With a `trainer` group, as lightning-hydra-template has. Returns the strategy group's key."""
    top = request.param == "top"
    write_app(tmp_path, *["{strategy: ring}"] * top, "{trainer: default}")
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/default.yaml").write_text(
        ("strategy: ${strategy}" if top else "defaults: [{/strategy: ring}, _self_]")
        + "\n_target_: lightning.Trainer\naccelerator: cpu\nlogger: false\n"
    )
    (tmp_path / "trainer/ddp.yaml").write_text("defaults: [default, _self_]\nstrategy: ddp\n")
    return "strategy" if top else "strategy@trainer.strategy"


def built(folder, *overrides):
    return instantiate(composed(folder, *overrides).trainer).strategy


PREFIXES = ["strategy", "trainer.strategy"]


@pytest.mark.parametrize("prefix", [*PREFIXES, "++strategy", "++trainer.strategy"])
def test_either_prefix_sets_every_key(tmp_path, template, prefix):
    values = {key: f"other {key}" for key in DEFAULTS}
    config = composed(tmp_path, *(f"{prefix}.{key}={value}" for key, value in values.items()))
    assert OmegaConf.to_container(config, resolve=True)["trainer"]["strategy"] == values
    assert config.strategy == values


@pytest.mark.parametrize("prefix", PREFIXES)
def test_added_keys_and_groups_reach_the_trainers_strategy(tmp_path, template, prefix):
    mount = template.removeprefix("strategy") and "@trainer.strategy.aggregation"
    strategy = built(
        tmp_path,
        f"strategy/aggregation{mount}=loss_only",
        f"{prefix}.loss_aggregation.average_every=4",
        f"+{prefix}.timeout=5",
        f"+{prefix}.start_method=fork",
    )
    assert strategy._aggregation.average_every == 4
    assert (strategy._options, strategy._start_method) == (RingOptions(timeout=5), "fork")
    stock = built(tmp_path, f"{template}=ddp", f"{prefix}.bucket_cap_mb=3")
    assert (type(stock), stock._ddp_kwargs) == (DDPStrategy, {"bucket_cap_mb": 3})


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_stray_key_is_refused(tmp_path, template, prefix):
    for overrides, message in [
        ([f"+{prefix}.shard_optimizer=true"], "remove \\+ prefix"),
        ([f"{prefix}.shard_optimiser=true"], "Could not override"),
        ([f"+{prefix}.shard_optimiser=true"], "Did you mean 'shard_optimizer'"),
        ([f"{template}=ddp", f"{prefix}.log_stats=true"], "Could not override"),
        (["trainer=ddp", f"++{prefix}.log_stats=true"], "log_stats=true' would have no effect"),
    ]:
        with pytest.raises((HydraException, releases.instantiating(TypeError)), match=message):
            built(tmp_path, *overrides)


def test_a_name_replaces_the_strategy_only_if_no_option_is_lost(tmp_path, template):
    for override in "trainer=ddp", "trainer.strategy=ddp":
        config = OmegaConf.to_container(composed(tmp_path, override), resolve=True)
        assert config["trainer"]["strategy"] == "ddp"
    mount = template.removeprefix("strategy") and "@trainer.strategy.transport"
    for override in "trainer.strategy=ring", "~trainer.strategy":
        with pytest.raises(ConfigCompositionException, match=f"no effect.* {template}=ring"):
            composed(tmp_path, override, f"strategy/transport{mount}=tcp")


def test_what_hydra_suggests_for_a_mounted_group_is_not_lost(tmp_path):
    write_app(tmp_path, "{strategy@trainer.strategy: ring}")
    assert composed(tmp_path, "+strategy/transport=tcp").trainer.strategy.transport == "tcp"
    with pytest.raises(ConfigCompositionException, match="more than once"):
        composed(tmp_path, "+strategy=ddp")


def test_an_experiment_sets_options_only_at_the_mount(tmp_path, template):
    (tmp_path / "experiment").mkdir()
    blocks = ["strategy: {log_stats: true}", "trainer: {strategy: {log_stats: true}}"]
    if template != "strategy":
        blocks.reverse()
    for name, block in zip(["right", "wrong"], blocks, strict=True):
        (tmp_path / f"experiment/{name}.yaml").write_text(f"# @package _global_\n{block}\n")
    config = composed(tmp_path, "+experiment=right", "strategy.timeout=5")
    assert config.trainer.strategy == DEFAULTS | {"log_stats": True, "timeout": 5}
    with pytest.raises(ConfigCompositionException, match="Move its keys to"):
        composed(tmp_path, "+experiment=wrong")


@pytest.mark.parametrize("prefix", [*PREFIXES, "+strategy", "+trainer.strategy"])
def test_a_whole_dict_is_merged(tmp_path, template, prefix):
    config = composed(tmp_path, f"{prefix}={{timeout:5}}", "strategy.log_stats=true")
    assert config.trainer.strategy == DEFAULTS | {"log_stats": True, "timeout": 5}


def test_a_users_app_trains_with_the_group_mounted(tmp_path):
    (tmp_path / "mounted.yaml").write_text(
        (ROOT / "tests/harness/user_app/config.yaml")
        .read_text()
        .replace("{strategy: ring}", "{strategy@trainer.strategy: ring}")
        .replace("  strategy: ${strategy}\n", "")
    )
    overrides = ["strategy.transport=tcp", "+strategy.trace_path=trace.json"]
    reports = train_user_app(tmp_path, "--config-name=mounted", *overrides)
    assert [(report["links"][0], report["weight"]) for report in reports] == [("tcp", 4)] * 2
    assert (tmp_path / "trace.json").is_file()


def test_a_users_app_trains_on_stock_ddp(tmp_path):
    """test_install.py trains the same app on the ring, with both forms of override."""
    reports = train_user_app(tmp_path, "strategy=ddp")
    assert [(report["backend"], report["weight"]) for report in reports] == [("gloo", 4)] * 2
