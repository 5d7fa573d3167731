"""Lightning's private names: only two folders use them, and this release has each of them."""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

import lightning
import pytest
import torch.utils.data
import torchmetrics
from harness import releases

import lightning_ringstrategy
from lightning_ringstrategy.strategy.loops import internals, selection

PACKAGE = Path(lightning_ringstrategy.__file__).parent
ADAPTERS = {PACKAGE / "strategy" / "loops", PACKAGE / "strategy" / "fabric"}
LIGHTNING = [Path(lightning.__file__).with_name(part) for part in ("pytorch", "fabric")]
# torch's or Python's own, which Lightning also happens to have.
NOT_LIGHTNINGS = {"_version", "_make", "_replace", "_start_method", "_check_input_dim"}
OUR_OWN_METHODS = {"_lend_states", "_follow", "act", "_agreeing", "_ending_epoch_together"}


# What Lightning 2.5 may lack, and where we do without it.
NEW = set()
if not releases.has("lightning", "2.6"):
    NEW = {"_val_check_time_interval", "_swap_models", "_broadcast_sigterm_tensor"}


def sources(*folders):
    return [
        path
        for folder in folders
        for path in sorted(folder.rglob("*.py*"))
        if path.suffix != ".pyc"
    ]


@cache
def defined_in(*paths):
    """Private functions, classes, and attributes that are assigned on `self` or in a class."""
    names = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif is_assigned and isinstance(node, ast.Name):
                names.add(node.id)
            elif is_assigned and getattr(getattr(node, "value", None), "id", "") == "self":
                names.add(getattr(node, "attr", ""))
    return names


def private_names(path):
    """Attributes, imported names, and the names that `patches` is given."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        found = []
        if isinstance(node, ast.Attribute):
            found = [(node.attr, getattr(node.value, "id", "") == "self")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("lightning."):
            found = [(alias.name, False) for alias in node.names]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("set", "wrap"):
            found = [(getattr(argument, "value", ""), False) for argument in node.args[1:2]]
        for name, on_self in found:
            if isinstance(name, str) and re.match(r"_[^_]", name):
                yield name, on_self, f"{path.relative_to(PACKAGE)}:{node.lineno}"


def test_only_two_folders_use_them():
    outside = [path for path in sources(PACKAGE) if ADAPTERS.isdisjoint(path.parents)]
    theirs = defined_in(*sources(*LIGHTNING)) - defined_in(*outside) - NOT_LIGHTNINGS
    used = [(name, at) for path in outside for name, _, at in private_names(path) if name in theirs]
    assert used == []


def test_this_release_has_every_name_that_we_rely_on():
    others = Path(torch.utils.data.dataloader.__file__), Path(torchmetrics.metric.__file__)
    others += (Path(torch.amp.grad_scaler.__file__),)
    theirs = defined_in(*sources(*LIGHTNING), *others) | NOT_LIGHTNINGS | {"_NormBase"} | NEW
    theirs |= vars(lightning.Trainer(logger=False)).keys()  # some are set from outside
    theirs |= {"_is_checkpoint_valid", "_group_tensors_by_device_and_dtype"}  # torch's
    ours = defined_in(*sources(PACKAGE))
    # We assign some of Lightning's attributes, which does not make them ours.
    own_on_others = {"_ring", "_options", "_settings", "_is_untrained_copy", *OUR_OWN_METHODS}
    own_on_others |= {"_ScriptLauncher", "_launch", "_port_for_new_ranks", "_reduced", "_patches"}
    own_on_others |= {"_finish_gradients", "_join_sweep", "_needs_launcher"}
    missing = [
        f"{name}, used at {at}"
        for path in sources(*ADAPTERS)
        for name, on_self, at in private_names(path)
        if name not in theirs and not (name in ours and (on_self or "set(self" in line(at)))
        if name not in own_on_others
    ]
    assert not missing, f"Lightning {lightning.__version__} no longer has:\n" + "\n".join(missing)


def line(at):
    path, number = at.split(":")
    return (PACKAGE / path).read_text(encoding="utf-8").splitlines()[int(number) - 1]


def overrides():
    for kind in *internals.Extension.__subclasses__(), selection.AcceleratorConnector:
        for name, value in vars(kind).items():
            is_method = inspect.isfunction(value) or isinstance(value, property)
            if is_method and name not in OUR_OWN_METHODS | NEW and not name.startswith("__"):
                yield pytest.param(kind, name, id=f"{kind.__name__}.{name}")


@pytest.mark.parametrize(("kind", "name"), list(overrides()))
def test_this_release_has_every_method_that_we_override(kind, name):
    base, ours = kind.__bases__[-1], vars(kind)[name]
    where = f"{base.__name__}.{name} of Lightning {lightning.__version__}"
    assert hasattr(base, name), f"{where} is gone, so our override is never called"
    if inspect.isfunction(ours):
        own, theirs = (inspect.signature(x).parameters for x in (ours, getattr(base, name)))
        if "args" in theirs and "args" not in own:
            return  # a decorator hides them
        named = [key for key, x in own.items() if x.kind == x.POSITIONAL_OR_KEYWORD]
        expected = list(theirs)[: len(named)] if len(named) < len(own) else list(theirs)
        assert named == expected, f"{where} takes other arguments than our override"


@pytest.mark.parametrize("name", ["_configure_launcher", "process_dataloader", "optimizer_step"])
def test_fabric_still_calls_what_its_strategy_overrides(name):
    texts = (path.read_text(encoding="utf-8") for path in sources(LIGHTNING[1]))
    assert any(f"strategy.{name}(" in text for text in texts)
