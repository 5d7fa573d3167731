"""`hydra/callbacks=run`: a Hydra app runs itself on the hosts, as `lightning-ring run` would."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from lightning_ringstrategy.cli.run.main import launch
from lightning_ringstrategy.cli.run.request import Request
from lightning_ringstrategy.launch.hydra_jobs import app_arguments, quoted


class RunOnHosts(Callback):
    """With no hosts it does nothing, and so it is in the ranks."""

    def __init__(
        self,
        hosts: str | Sequence[str] | None = None,
        hostfile: str | None = None,
        ssh: str = "ssh",
        env: str | Sequence[str] = (),
        ignore_differences: bool = False,
    ) -> None:
        if isinstance(hosts, Sequence) and not isinstance(hosts, str):
            hosts = ",".join(map(str, hosts))
        self._options: dict[str, Any] = {
            "hosts": None if hosts is None else str(hosts),
            "hostfile": hostfile,
            "ssh": ssh,
            "env": [env] if isinstance(env, str) else list(env),
            "ignore_differences": ignore_differences,
        }
        self._is_on = hosts is not None or hostfile is not None

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        if self._is_on:
            self._run(config, "RUN", "run")

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if self._is_on:
            self._run(config, "MULTIRUN", "sweep")

    def _run(self, config: DictConfig, mode: str, node: str) -> NoReturn:
        # Hydra would only warn of an exception, and then train here.
        try:
            sys.exit(launch(Request.of(_arguments(config, mode, node), **self._options)))
        except ValueError as error:
            sys.exit(f"lightning-ring: {error}")
        except Exception:
            sys.exit(traceback.format_exc())


def _arguments(config: DictConfig, mode: str, node: str) -> list[str]:
    HydraConfig.instance().set_config(config)  # for `${hydra:...}` in the folder's name
    hydra = config.hydra
    # Each rank would name the folder by its own clock.
    overrides = [f"hydra.mode={mode}", f"hydra.{node}.dir={quoted(str(hydra[node].dir))}"]
    for name, callback in hydra.callbacks.items():
        if str(callback.get("_target_")).endswith(RunOnHosts.__name__):
            overrides += [f"++hydra.callbacks.{name}.{key}=null" for key in ("hosts", "hostfile")]
    return app_arguments(hydra, overrides)
