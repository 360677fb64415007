"""Run the benchmarks and print one Markdown table. Exits with 1 if a target is missed or a run fails."""

import argparse
import os
import sys

from benchmarks import (
    ceiling,
    custom_jobs,
    dashboard,
    deployed,
    deployed_memory,
    devices,
    elastic,
    embedding_save,
    embeddings,
    fashion_mnist,
    flower_app,
    memory,
    parallelize,
    population,
    ray_cluster,
    robust,
    secure,
    sharded_memory,
    sharded_restarts,
    sharded_save,
    startup,
    throughput,
    trainer,
)
from benchmarks.harness.command import CORES
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.table import Figure, markdown

# A benchmark is a module with a one-line docstring and `measure() -> list[Figure]`.
BENCHMARKS = {
    module.__name__.removeprefix("benchmarks."): module
    for module in (
        throughput,
        population,
        memory,
        fashion_mnist,
        deployed,
        deployed_memory,
        robust,
        secure,
        flower_app,
        custom_jobs,
        elastic,
        trainer,
        devices,
        sharded_save,
        sharded_memory,
        sharded_restarts,
        parallelize,
        embeddings,
        embedding_save,
        ray_cluster,
        ceiling,
        startup,
        dashboard,
    )
}


def chosen_names() -> list[str]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name}\n  {module.__doc__}" for name, module in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="the benchmarks to run (default: all)")
    names = parser.parse_args().names or list(BENCHMARKS)
    for name in names:
        if name not in BENCHMARKS:
            parser.error(f"unknown benchmark '{name}'; there are: {', '.join(BENCHMARKS)}")
    if len(os.sched_getaffinity(0)) < CORES:
        parser.error(f"the benchmarks need {CORES} cores, and this process may use fewer")
    return names


def main() -> int:
    names = chosen_names()
    figures: dict[str, list[Figure]] = {}
    for name in names:
        print(name, file=sys.stderr)
        try:
            figures[name] = BENCHMARKS[name].measure()
        except BenchmarkError as error:
            # The others take minutes, so their figures are worth keeping.
            print(f"{name} failed: {error}", file=sys.stderr)
    print(markdown(figures))
    failed = [name for name in names if name not in figures]
    if failed:
        print(f"\nFailed to run: {', '.join(failed)}")
    missed = any(figure.missed for group in figures.values() for figure in group)
    return 1 if failed or missed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
