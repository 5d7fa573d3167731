"""Times the GPT recipe's training step under strategy=ring and strategy=ddp."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import report
from benchmarks.arguments import positive
from benchmarks.rounds import alternate
from benchmarks.team import ENVIRONMENT, ROOT

STRATEGIES = ["ring", "ddp"]
WARM_UP = 10  # steps; DDP rebuilds its buckets in the second


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("overrides", nargs="*", help="for the recipe, in both arms, such as model.width=512")
    add("--rounds", type=positive, default=4, help="runs of each strategy")
    add("--steps", type=positive, default=100, help="timed steps in a run")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    return parser.parse_args()


def step_seconds(strategy: str, steps: int, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        times = Path(folder, "steps.json")
        command = [
            sys.executable,
            ROOT / "examples/gpt/train.py",
            f"strategy={strategy}",
            f"hydra.run.dir='{folder}'",
            f"trainer.callbacks=[{{_target_: benchmarks.step_clock.StepClock, path: '{times}'}}]",
            f"trainer.max_steps={WARM_UP + steps + 1}",
            "+trainer.limit_val_batches=0",
            "+trainer.enable_progress_bar=false",
            "sample.length=0",
            *overrides,
        ]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": path}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"The recipe failed under strategy={strategy}:\n{result.stderr}")
        return median(json.loads(times.read_text())[WARM_UP:])


def main() -> None:
    args = parse()
    args.output.mkdir(parents=True, exist_ok=True)
    runs = {name: partial(step_seconds, name, args.steps, args.overrides) for name in STRATEGIES}
    samples = alternate("Recipe", runs, args.rounds)
    rows = [
        [name, report.spread(values, 1e3), f"{median(samples['ddp']) / median(values):.2f}"]
        for name, values in samples.items()
    ]
    sections = [
        "# Step time of the GPT recipe",
        f"{report.machine()} Median of {args.rounds} alternating runs, each the median of "
        f"{args.steps} steps. Overrides: {' '.join(args.overrides) or 'none'}.",
        report.table(["strategy", "milliseconds a step (range)", "times as fast as ddp"], rows),
    ]
    report.publish(sections, args.output / "step_time.md")


if __name__ == "__main__":
    main()
