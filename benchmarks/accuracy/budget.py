"""What `--max-loss` gains and really loses, with plain resizing beside it, and whether its bound holds.

    python benchmarks/accuracy/budget.py MODELS.yaml RUNS/ [--rows ROW...] [--tries LOSS:SEED...] [--models NAME...]

Each run is kept in RUNS, so it may be stopped, or shared between processes. It prints all that are there, as Markdown.
MODELS.yaml names each model, with paths relative to it. Any other key is an option of `fuse`:

    yolov8n:
      model: yolov8n.onnx
      calibrate: frames
      data: data.yaml        # labels, which the search never sees
      group: detectors       # for the geometric means
      rows: [float, int8, rk3588, bm1684x]
      cut_head: true

A run breaks the bound if its real loss passes it by more than chance: 1.645 standard errors of the paired difference,
by a bootstrap over the labelled images. The chips' rows need what those of table.py do.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, mean

import yaml
from budget_runs import ROWS, Entry, one_run

BY_CHANCE = 1.645


def table(runs: list[dict]) -> Iterator[str]:
    yield "| Model | In | Bound | Chosen | Estimate | Result | Resizing by the same rule | Resizing as fast | Seconds |"
    yield "|---|---|--:|---|--:|--:|--:|--:|--:|"
    groups = defaultdict(list)
    for run in runs:
        groups[run["row"], run["group"], run["max_loss"]].append(run)
    for (row, group, bound), own in groups.items():
        for run in own:
            cells = [_cell(run.get(key)) for key in ("result", "resized", "as_fast")]
            estimate = "{:.1f} ± {:.1f}".format(*run["estimate"])
            cells = [run["name"], row, f"{bound:g}", run["chosen"], estimate, *cells, f"{run['seconds']:.0f}"]
            yield f"| {' | '.join(cells)} |"
        if len(built := [run for run in own if "result" in run]) > 1:
            means = (_cell(_mean([run[key] for run in built])) for key in ("result", "resized"))
            yield f"| **{len(built)} {group}** | {row} | {bound:g} | | | **{next(means)}** | {next(means)} | | |"


def _mean(points: list[dict]) -> dict:
    return {"speed": geometric_mean(each["speed"] for each in points), "loss": mean(each["loss"] for each in points)}


def _cell(point: dict | None) -> str:
    return f"{point['speed']:.2f} for {round(point['loss'], 1) + 0:.1f}" if point else ""


def sweep(runs: list[dict]) -> Iterator[str]:
    yield "| `--max-loss` | Runs | Refused | Mean estimate | Mean loss | Worst | Past it | By more than chance |"
    yield "|--:|--:|--:|--:|--:|--:|--:|--:|"
    for bound in sorted({run["max_loss"] for run in runs}):
        own = [run for run in runs if run["max_loss"] == bound]
        if built := [run for run in own if "result" in run]:
            losses = [run["result"]["loss"] for run in built]
            broken = sum(loss - BY_CHANCE * run["error"] > bound for loss, run in zip(losses, built))
            figures = f"{mean(run['estimate'][0] for run in built):.1f} | {mean(losses):.1f} | {max(losses):.1f}"
            past = sum(loss > bound for loss in losses)
            yield f"| {bound:g} | {len(own)} | {len(own) - len(built)} | {figures} | {past} | {broken} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("listing", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--tries", nargs="+", default=["1:0"], help="the first table is of seed 0")
    parser.add_argument("--models", nargs="+")
    given = parser.parse_args()
    listed = yaml.safe_load(given.listing.read_bytes())
    given.runs.mkdir(exist_ok=True)
    for name in given.models or listed:
        entry = Entry(name, listed[name], given.listing.parent)
        for row in (row for row in given.rows if row in entry.rows):
            for bound, seed in (each.split(":") for each in given.tries):
                if not (file := given.runs / f"{name}-{row}-{bound}-{seed}.json").exists():
                    file.write_text(json.dumps(one_run(entry, row, float(bound), int(seed), file.with_suffix(""))))
    runs = [json.loads(file.read_text()) for file in given.runs.glob("*.json")]
    runs.sort(key=lambda run: (list(ROWS).index(run["row"]), run["max_loss"], list(listed).index(run["name"])))
    print(*table([run for run in runs if not run["seed"]]), "", *sweep(runs), sep="\n")


if __name__ == "__main__":
    main()
