"""Runs each suite in a fresh process, and prints the results."""

from __future__ import annotations

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import click

from benchmarks import report
from benchmarks.recordings import CACHE
from benchmarks.results import Figure, Race
from benchmarks.runner import BASELINE, MODULES, VIDEO, run


def _saved(suite: str) -> list[Race | Figure]:
    file = CACHE / f"{suite}.json"
    if not file.exists():
        raise click.ClickException(f"the suite {suite} has not been run")
    return [(Race if "times" in row else Figure)(**row) for row in json.loads(file.read_text())]


@click.command(help=f"Run the named suites, or all of them: {', '.join(MODULES)}.")
@click.argument("suites", nargs=-1, type=click.Choice(list(MODULES)), metavar="[SUITE]...")
@click.option("--publish", is_flag=True, help="Then put the latest results of every suite into docs/.")
@click.option("--video", type=click.Path(exists=True, dir_okay=False), help="A camera's clip, for the camera suites.")
@click.option("--baseline", metavar="COMMIT", help="Compare with that commit's code, in place of running every suite.")
def main(suites: tuple[str, ...], publish: bool, video: str | None, baseline: str | None) -> None:
    if baseline is not None:
        os.environ[BASELINE] = baseline
        suites = (*suites, "baseline")
    if video is not None:
        os.environ[VIDEO] = os.path.abspath(video)  # Each suite has a process of its own.
    for suite in suites or MODULES:
        click.echo(f"Running {suite}", err=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run, suite).result()
    results = [result for suite in suites or MODULES for result in _saved(suite)]
    click.echo("\n\n".join([*report.tables(results).values(), "\n".join(report.past_their_targets(results))]))
    if publish:
        report.publish([result for suite in MODULES for result in _saved(suite)])


if __name__ == "__main__":
    main()
