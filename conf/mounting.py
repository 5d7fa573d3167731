"""Keeps the strategy's options in one node of a config, wherever the group is mounted.

YAML alone cannot: a group's file names one package, and Hydra lets `+key=value` add a key anywhere,
also where nothing reads it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partialmethod
from posixpath import dirname
from typing import Any

from hydra._internal import config_loader_impl
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf

from lightning_ringstrategy.patches import Patches

_TOP, _IN_TRAINER = "strategy", "trainer.strategy"

_overrides: ContextVar[list[Override]] = ContextVar("overrides")  # of the composition under way


def install() -> None:
    """For good, as Hydra has no hook between its defaults list and its overrides."""
    for_good, loader = Patches(), config_loader_impl.ConfigLoaderImpl
    for_good.wrap(config_loader_impl, "create_defaults_list", _note_overrides)
    compose = partialmethod(_compose, loader._compose_config_from_defaults_list)
    for_good.set(loader, "_compose_config_from_defaults_list", compose)


def _note_overrides(create: Callable[..., object], **arguments: Any) -> object:
    _overrides.set([each for each in arguments["overrides_list"] if not each.is_sweep_override()])
    return create(**arguments)


def _compose(
    loader: object, compose: Callable[..., DictConfig], defaults: list[ResultDefault], repo: object
) -> DictConfig:
    mount = _mount(defaults)
    if mount is None:
        return compose(loader, defaults, repo)
    for default in defaults:
        if default.package == _TOP and str(default.config_path).startswith("strategy/"):
            default.package = mount
    config = compose(loader, defaults, repo)
    place, other = (_IN_TRAINER, _IN_TRAINER) if mount == _TOP else (mount, _TOP)
    if isinstance(block := _raw(config, other), dict) and _sets_keys(block, mount, other):
        raise ConfigCompositionException(
            f"The strategy is mounted at {mount}, but a config file sets keys under {other}, and "
            f"only one of the two would be read. Move its keys to {mount}."
        )
    if _is_replaced(config, place):
        _refuse_options(place, "strategy" if mount == _TOP else f"strategy@{mount}")
    elif mount != _TOP and _raw(config, _TOP) in (None, f"${{{mount}}}"):
        _link(config, _TOP, mount)
    elif _raw(config, place) == "${strategy}":
        _link(config, place, _TOP)
    return config


def _mount(defaults: list[ResultDefault]) -> str | None:
    """None if the config has none of our strategies, or has no top-level key to spare for it."""
    if not any(default.config_path in ("strategy/ring", "strategy/ddp") for default in defaults):
        return None
    mounts = {str(x.package) for x in defaults if dirname(str(x.config_path)) == "strategy"}
    if len(mounts) > 1:
        raise ConfigCompositionException(
            f"The strategy group is mounted more than once: at {' and '.join(sorted(mounts))}. "
            "To choose another strategy, override the one mount, with no `+`."
        )
    (mount,) = mounts
    return mount if mount and not mount.startswith("strategy.") else None


def _sets_keys(block: dict[str, object], mount: str, path: str) -> bool:
    """Under the Trainer, a strategy may be built from the group's values and some of its own."""
    refers = [f"${{{mount}" in str(value) for value in block.values()]
    return not (any(refers) if path == _IN_TRAINER else all(refers))


def _raw(config: DictConfig, path: str) -> object:
    """With no interpolation resolved, as what it refers to may come only with an override."""
    value: object = OmegaConf.to_container(config)
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_replaced(config: DictConfig, place: str) -> bool:
    """Whether a name such as "ddp", or nothing, will stand where the group's strategy belongs."""
    value = _raw(config, place)
    for override in _overrides.get():
        if override.key_or_group == place:
            value = "" if override.is_delete() else override.value()
    return isinstance(value, str) and value != "???" and "${" not in value


def _refuse_options(place: str, group: str) -> None:
    for override in _overrides.get():
        if override.key_or_group.startswith(("strategy.", "strategy/", f"{place}.")):
            raise ConfigCompositionException(
                f"'{override.input_line}' would have no effect, as {place} is set to a name or "
                f"removed. Leave {place} as it is, and choose with {group}=ring or {group}=ddp."
            )


def _link(config: DictConfig, path: str, target: str) -> None:
    """An override follows an interpolation that is a dict's node. It would replace a string's."""
    OmegaConf.update(config, path, DictConfig(f"${{{target}}}"), merge=False)
    for override in _overrides.get():
        # A whole dict would replace either.
        if override.key_or_group == path and isinstance(override.value(), dict):
            override.key_or_group = target
