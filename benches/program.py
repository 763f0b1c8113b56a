"""Running the `retinula` command in a scratch folder."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

ROOT = Path(__file__).parents[1]
PROGRAM = ROOT / "target/release/retinula"
BOARDS = ("qemu-m0", "qemu-m4", "qemu-m55", "qemu-rv32")
_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)


def retinula(*arguments: object) -> Any:
    """Runs a command, and gives its JSON."""
    command = [str(PROGRAM), "--json", "--quiet", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=SCRATCH))


def measured(*arguments: object, is_read: bool = True) -> tuple[Any, float, int]:
    """Runs a command, and gives its JSON if `is_read`, its seconds and its peak memory in bytes."""
    command = ["/usr/bin/time", "-f", "%e %M", PROGRAM, "--json", "--quiet", *arguments]
    run = subprocess.run(list(map(str, command)), cwd=SCRATCH, check=True, capture_output=True)
    seconds, peak = run.stderr.split()
    return json.loads(run.stdout) if is_read else None, float(seconds), 1024 * int(peak)


def toml(keys: dict[str, Any]) -> str:
    """A line for each key."""
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def write_recipe(recipe: dict[str, Any]) -> None:
    """Writes `recipe.toml` from a recipe as `tomllib` reads it."""
    text = toml({key: value for key, value in recipe.items() if key not in ("layer", "features")})
    text += "".join("[[layer]]\n" + toml(layer) for layer in recipe["layer"])
    if "features" in recipe:
        text += "[features]\n" + toml(recipe["features"])
    (SCRATCH / "recipe.toml").write_text(text)


def train(data: object, recipe: dict[str, Any], *options: object) -> Any:
    """Trains `model`, and gives the command's JSON."""
    write_recipe(recipe)
    return retinula("train", data, "--recipe", "recipe.toml", "-o", "model", *options)


def spread(shares: list[float], digits: int = 2) -> str:
    """The mean and the range, in percent."""
    middle, low, high = (f"{100 * pick(shares):.{digits}f}" for pick in (mean, min, max))
    return f"{middle}% ({low} to {high})"


def table(*columns: str) -> None:
    """Prints the head of a Markdown table."""
    print()
    row(*columns)
    row("---", *["---:"] * (len(columns) - 1))


def row(*cells: object) -> None:
    """Prints a row of one."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def verify_on_boards(data: str, count: int, boards: tuple[str, ...] = BOARDS) -> None:
    """Verifies `model.rtn` on the first test images, and prints a table."""
    table("Board", f"Mismatches in {count} images", "Instructions an image", "Stack, bytes")
    for board in boards:
        found = retinula("verify", "model.rtn", data, "--board", board, "--limit", count)
        row(board, found["mismatches"], f"{found['instructions']:,}", found["stack_bytes"])


def run_on_m4(source: str) -> list[str]:
    """The lines that a C program prints, with the scratch folder's `model.h` and library."""
    make = ["make", "-s", "-B", "run", "-f", str(ROOT / "examples/c/Makefile")]
    make += [f"SOURCES={ROOT / 'benches' / source}", "QEMU_FLAGS=-icount shift=7,sleep=off"]
    return subprocess.check_output(make, cwd=SCRATCH, text=True).splitlines()


def run_parts(parts: dict[str, Callable[[], None]]) -> None:
    """Runs those that the arguments name."""
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(parts):
        sys.exit(f"name one or more of: {', '.join(parts)}")
    for name in sys.argv[1:]:
        parts[name]()
