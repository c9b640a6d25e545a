"""The `lightning-tcav` command. Each sub-command imports only what it needs."""

import argparse
import contextlib
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_tcav.errors import TCAVError
from lightning_tcav.version import VERSION

if TYPE_CHECKING:
    import pandas as pd

    from lightning_tcav.results.comparison import Comparison
    from lightning_tcav.results.result import TCAVResult

REGRESSION, ERROR = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        return int(args.run(args))
    except (TCAVError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:  # Python's own exit code for a crash is 1, which would read as a regression.
        traceback.print_exc()
    return ERROR


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-tcav",
        description="Score concepts in checkpoints, discover shortcuts, compare results, and write reports.",
        epilog=f"Exit codes: 0 success, {REGRESSION} regression or broken expectation, {ERROR} error.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="command")

    score = commands.add_parser("score", help="score checkpoints, set up as in a LightningCLI config")
    score.add_argument("checkpoints", nargs="+", help="checkpoint files, or folders of them")
    score.add_argument("-o", "--output", metavar="FOLDER", help="save each result here, named after its checkpoint")
    score.add_argument("--table", choices=("scores", "reliance"), default="scores", help="to print as JSON or CSV")
    score.set_defaults(run=_score)

    discover = commands.add_parser("discover", help="propose shortcuts that a checkpoint may rely on")
    discover.add_argument("checkpoint")
    discover.add_argument("--report", metavar="HTML", default="discovery.html", help="default: %(default)s")
    discover.add_argument("-o", "--output", metavar="CSV", help="save each example's strengths here")
    discover.set_defaults(run=_discover)

    for command in (score, discover):
        command.add_argument(
            "-c", "--config", required=True, help="LightningCLI's YAML. `score` needs a TCAVCallback in it"
        )
        command.add_argument("--model", metavar="CLASS", help="the model's import path, if the YAML has no class_path")
        command.add_argument("--data", metavar="CLASS", help="the DataModule's import path, likewise")
        command.add_argument("--device", help="default: cuda if there is one, else cpu")
        command.add_argument("--weights", metavar="KEY", help="which to use, if a checkpoint holds several sets (EMA)")
        command.add_argument("--trust", action="store_true", help="allow checkpoints that can run code when loaded")

    compare = commands.add_parser("compare", help="compare two saved results")
    compare.add_argument("baseline")
    compare.add_argument("candidate")
    compare.add_argument("--max-change", type=float, help="how far a reliance may move, in probability")
    compare.set_defaults(run=_compare)

    for command in (score, compare):
        command.add_argument("--format", choices=("table", "json", "csv"), default="table", help="of what is printed")
        command.add_argument("--report", metavar="HTML", help="also write a report")

    check = commands.add_parser("check", help="test a saved result against its concepts' `expect`")
    check.add_argument("result")
    check.set_defaults(run=_check)

    report = commands.add_parser("report", help="write an HTML report of saved results")
    report.add_argument("results", nargs="+", help="one result, or a history as several files or a folder")
    report.add_argument("-o", "--output", metavar="HTML", required=True)
    report.set_defaults(run=_report)
    return parser


def _score(args: argparse.Namespace) -> int:
    import pandas as pd

    from lightning_tcav.cli.config import set_up
    from lightning_tcav.engine.sweep import score_checkpoints

    with contextlib.redirect_stdout(sys.stderr):  # The user's code may print, and stdout may be parsed.
        model, data, options = set_up(args.config, args.model, args.data, args.device, needs_concepts=True)
        results = score_checkpoints(model, args.checkpoints, data, options, args.trust, True, args.weights)
    names = [result.provenance["checkpoint"] for result in results]
    if args.output:
        stems = [Path(name).stem for name in names]
        for position, (stem, result) in enumerate(zip(stems, results, strict=True)):
            result.save(Path(args.output) / f"{stem}{f'-{position}' * (stems.count(stem) > 1)}.json")
    frames = [
        r.to_frame(args.table).assign(checkpoint=name, step=r.step) for name, r in zip(names, results, strict=True)
    ]
    text = "\n\n".join(f"{name}\n{result!r}" for name, result in zip(names, results, strict=True))
    _emit(args, results, text, pd.concat(frames), {})
    return 0


def _discover(args: argparse.Namespace) -> int:
    from lightning_tcav.cli.config import set_up
    from lightning_tcav.engine.discovering import CANDIDATES, find_candidates
    from lightning_tcav.engine.sweep import load_weights
    from lightning_tcav.reporting.report import write_report
    from lightning_tcav.results import storage

    with contextlib.redirect_stdout(sys.stderr):
        model, data, options = set_up(args.config, args.model, args.data, args.device, needs_concepts=False)
        load_weights(model, args.checkpoint, args.trust, args.weights)
        discovery = find_candidates(model, data, options, CANDIDATES, progress=True)
    write_report(discovery, args.report)
    if args.output:
        storage.write_atomically(args.output, storage.to_csv(discovery.strengths.reset_index()).encode())
    _show(f"{discovery!r}\nThe report is {args.report}.")
    return 0


def _compare(args: argparse.Namespace) -> int:
    from lightning_tcav.results.comparison import compare

    comparison = compare(args.baseline, args.candidate, max_change=args.max_change)
    _emit(args, comparison, repr(comparison), comparison.to_frame(), {"regressed": comparison.regressed})
    return REGRESSION if comparison.regressed else 0


def _check(args: argparse.Namespace) -> int:
    from lightning_tcav.results.expectations import check
    from lightning_tcav.results.result import TCAVResult

    failures = check(TCAVResult.load(args.result))
    _show("\n\n".join(str(failure or f"{name!r} is as expected.") for name, failure in failures.items()))
    return REGRESSION if any(failures.values()) else 0


def _report(args: argparse.Namespace) -> int:
    from lightning_tcav.reporting.report import write_report
    from lightning_tcav.results.result import TCAVResult

    paths = (Path(os.path.expanduser(given)) for given in args.results)
    files = [file for path in paths for file in (sorted(path.glob("[!.]*.json")) if path.is_dir() else [path])]
    results = [TCAVResult.load(file) for file in files]
    write_report(
        sorted(results, key=lambda result: (result.step or 0, result.provenance.get("position", 0))),
        args.output,
    )
    return 0


def _emit(
    args: argparse.Namespace,
    subject: "list[TCAVResult] | Comparison",
    text: str,
    frame: "pd.DataFrame",
    summary: dict[str, bool],
) -> None:
    from lightning_tcav.results import storage

    if args.format == "json":
        text = json.dumps(summary | {"rows": storage.records(frame)})
    try:
        if args.report:  # First, so that it does not depend on what becomes of the output.
            from lightning_tcav.reporting.report import write_report

            write_report(subject, args.report)
    finally:
        _show(storage.to_csv(frame).rstrip("\n") if args.format == "csv" else text)


def _show(text: str) -> None:
    """Print, so that neither the terminal's encoding nor a reader that stops early changes the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
