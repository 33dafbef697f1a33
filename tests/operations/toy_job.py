"""A small job behind the real command line, which a test can hold at a known point."""

import time
from pathlib import Path

import click
import numpy as np

from distmmf.cli.exits import run_to_exit
from distmmf.cli.options import cluster_options, json_option, max_error_option, output_options
from distmmf.cli.session import cluster, report
from distmmf.cli.settings import add_settings
from distmmf.jobs.job import run_job
from distmmf.store import Contents

STAGES, TASKS = 3, 8
HELD_STAGE, FIRST_HELD_TASK = 1, 4


def expected(seed=0):
    values = np.arange(TASKS) + seed
    for stage in range(STAGES):
        values = 3 * values[::-1] + stage
    return values.tolist()


def task(index, scratch, stage, seed, gate, ballast):
    if gate and stage == HELD_STAGE and index >= FIRST_HELD_TASK:
        Path(f"{gate}.reached").touch()
        while Path(gate).exists():
            time.sleep(0.02)
    mirror = TASKS - 1 - index
    value = 3 * (scratch.read(f"stage{stage - 1}/{mirror}", "value") if stage else mirror + seed) + stage
    scratch.write(f"stage{stage}/{index}", {"value": np.array(value + ballast[0], np.int64)})
    return {"value": np.array(value)}


class Gate:
    def __init__(self, path):
        self.path = path

    def fingerprint(self):
        return "gate"


def run(out, seed=0, gate=None, padding=0, **options):
    # The gate is no part of the job's identity.
    held = Gate(gate)

    def body(job):
        # Large enough to be sent to each worker once, not with each task.
        ballast = np.zeros(10_000)
        for stage in range(STAGES):
            shared = job.scratch, stage, seed, held.path, ballast
            results = job.step(f"stage{stage}", "toy", task, range(TASKS), *shared)
        values = np.array([result["value"] for result in results])
        arrays = {"values": (("task",), values), "padding": (("byte",), np.ones(padding, np.uint8))}
        return Contents(arrays, {"kind": "toy", "relative_error": seed / 10})

    return run_job(body, out=out, input_bytes=0, **options)


@click.command()
@click.argument("out")
@click.option("--seed", default=0)
@click.option("--gate")
@click.option("--padding", default=0)
@cluster_options
@output_options
@max_error_option
@json_option
def toy(out, options, as_json, **arguments):
    from tests.operations import toy_job  # Workers import tasks by this name.

    with cluster(options, 0) as where:
        contents = toy_job.run(out, **arguments, **where)
    summary = {"values": contents.arrays["values"][1], "provenance": contents.attrs["provenance"]}
    report(summary, "done", as_json)


if __name__ == "__main__":
    run_to_exit(add_settings(toy))
