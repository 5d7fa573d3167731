"""Every way to choose a loss aggregation from Hydra."""

import pytest
from harness import releases
from harness.programs import ROOT, train_user_app
from hydra.utils import instantiate
from test_hydra import composed, write_app

from lightning_ringstrategy import LossAggregation, LossOnly
from lightning_ringstrategy.parallel.aggregation import _BY_NAME

APP = ROOT / "tests/harness/user_app"


class Capped(LossAggregation):
    def __init__(self, cap):
        self.cap = cap


def chosen(folder, *overrides):
    """As the recipes instantiate it."""
    return instantiate(composed(folder, *overrides).trainer.strategy, _convert_="all")._aggregation


@pytest.mark.parametrize("override", ["strategy/aggregation", "strategy.loss_aggregation"])
@pytest.mark.parametrize("name", _BY_NAME)
def test_both_forms_choose_each_mode(override, name):
    aggregation = chosen(APP, f"{override}={name}")
    expected = _BY_NAME[name]()
    assert (type(aggregation), vars(aggregation)) == (type(expected), vars(expected))


@pytest.mark.parametrize("name", _BY_NAME)
def test_each_mode_survives_another_mount(tmp_path, name):
    write_app(tmp_path, "{strategy@trainer.strategy: ring}")
    override = f"strategy/aggregation@trainer.strategy.aggregation={name}"
    assert type(chosen(tmp_path, override)) is type(_BY_NAME[name]())


def test_the_period_of_loss_only_is_a_key():
    overrides = ["strategy/aggregation=loss_only", "strategy.loss_aggregation.average_every=4"]
    aggregation = chosen(APP, *overrides)
    assert (type(aggregation), aggregation.average_every) == (LossOnly, 4)


def test_a_bad_period_is_refused_by_name():
    with pytest.raises(
        releases.instantiating(ValueError), match="average_every must be a whole number"
    ):
        chosen(APP, "strategy/aggregation=loss_only", "strategy.loss_aggregation.average_every=0")


def test_a_name_wins_over_the_group():
    overrides = ["strategy/aggregation=loss_only", "strategy.loss_aggregation=sum"]
    assert type(chosen(APP, *overrides)) is _BY_NAME["sum"]


def test_a_subclass_is_chosen_on_the_command_line():
    aggregation = chosen(APP, f"strategy.loss_aggregation={{_target_:{__name__}.Capped,cap:3}}")
    assert (type(aggregation), aggregation.cap) == (Capped, 3)


def test_a_subclass_in_a_users_group_file_trains(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from lightning_ringstrategy import LossAggregation\n"
        "class Damped(LossAggregation):\n"
        "    def __init__(self, factor): self.factor = factor\n"
        "    def divisor(self, total_weight, contributors): return self.factor * total_weight\n"
    )
    (tmp_path / "strategy/aggregation").mkdir(parents=True)
    (tmp_path / "strategy/aggregation/damped.yaml").write_text(
        "# @package strategy\nloss_aggregation: {_target_: mine.Damped, factor: 2}\n"
    )
    overrides = ["strategy/aggregation=damped", "strategy.loss_aggregation.factor=4"]
    reports = train_user_app(tmp_path, *overrides)
    # The mean would take the weight to 4.
    assert [report["weight"] for report in reports] == [1, 1]
