"""The benchmark of set-up runs, on links that have their delay."""

import os
import sys

from harness import hosts, ranks


def benchmark(rank, folder):
    from benchmarks.setup_time.main import main

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    sys.argv[1:] = f"--hosts 2 --rounds 1 --round-trip-ms 12 --output {folder}".split()
    main()
    return (folder / "setup_time.md").read_text()


def test_both_works_are_reported_beside_ddp(tmp_path):
    hosts.require()
    (text,) = ranks.run(benchmark, 1, tmp_path)
    rows = [line.split("|")[2:-1] for line in text.splitlines() if line.startswith("| `")]
    assert len(rows) == 2
    for row in rows:
        count, ring, ddp, ratio = (float(cell.split()[0]) for cell in row)
        assert count == 2
        assert min(ring, ddp) > 3 * 0.012  # or the link had no delay
        assert abs(ratio - ring / ddp) < 0.02 * (1 + ratio)
