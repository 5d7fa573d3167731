"""For launchers that take a module, as in `torchrun -m lightning_ringstrategy.cli doctor`."""

from lightning_ringstrategy.cli.main import run

if __name__ == "__main__":
    run()
