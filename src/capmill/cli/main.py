"""The `capmill` command. Each subcommand's module is imported only when it runs."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from capmill import __version__
from capmill.runtime.program import run_program


def build_parser() -> argparse.ArgumentParser:
    description = "Video captioning. Training runs through `snakemake`."
    parser = argparse.ArgumentParser(prog="capmill", description=description)
    parser.add_argument("--version", action="version", version=f"capmill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, text: str, json: bool = False, config: bool = False) -> Any:
        """Return the `add_argument` method of the new subcommand."""
        add = commands.add_parser(name, help=text, description=text).add_argument
        if json:
            add("--json", action="store_true", dest="as_json", help="print JSON")
        if config:
            add("--configfile", type=Path, help="laid over config.yaml, as in snakemake")
        return add

    add = add_command("init", "make a directory in which snakemake works")
    add("directory", type=Path, metavar="DIR")

    add = add_command("download", "fetch a benchmark into data/")
    add("dataset", choices=["msrvtt", "msvd"], type=str.lower)

    add = add_command("check", "summarise and validate a dataset", json=True, config=True)
    add("dataset", metavar="DATASET")

    add = add_command("frames", "save the frames that the sampler picks")
    add("video", metavar="VIDEO")
    add("--count", type=int, default=8, metavar="N")
    add("--out", type=Path, required=True, metavar="DIR")

    add = add_command("caption", "caption videos, by default with the pretrained model", json=True)
    names_help = "MODEL is a result file, a model folder, hf/ORG/NAME or openai/NAME. "
    names_help += "A VIDEO is a file, a directory, or - for a list on standard input"
    add("names", nargs="+", metavar="[MODEL] VIDEO", help=names_help)
    add("--prompt", metavar="TEXT", help="what to ask a vision-language model")
    add("--detailed", action="store_true", help="write a paragraph of what happens, in order")
    add("--frames", type=int, metavar="N", help="how many frames of a clip it sees")
    add("--max-tokens", type=int, metavar="N", help="the limit on a caption's length")
    add("--base-url", metavar="URL", help="the server of an openai/NAME model")
    add("--concurrency", type=int, default=16, metavar="N", help="requests in flight")
    add("--dtype", metavar="TYPE", help="the precision of a vision-language model")
    add("--every", type=float, metavar="SECONDS", help="caption window by window")
    add("--shots", action="store_true", help="caption shot by shot")
    add("--min-shot", type=float, metavar="SECONDS", help="the shortest shot")
    add("--transcribe", action="store_true", help="add each clip's speech")
    add("--language", metavar="CODE", help="of the speech, such as en; by default it is detected")
    add("--speech-model", metavar="NAME", help="a Whisper repository on the hub, or a directory")
    add("--speech-context", action="store_true", help="add the speech to the model's prompt")
    add("--no-merge", action="store_false", dest="merge", help="keep equal shots as separate rows")
    add("--out", type=Path, metavar="FILE", help="write or resume a .jsonl, .csv, .vtt or .srt")
    add("--overwrite", action="store_true", help="replace that file instead of resuming it")
    add("--trust-code", action="store_true", help="run the code in a model folder")
    add("--alternatives", type=int, default=0, metavar="N", help="up to N next best captions")
    add("--category", help="the label, for a model trained with category labels")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])

    add = add_command("shots", "divide videos into shots, without a model", json=True)
    add("names", nargs="+", metavar="VIDEO")
    add("--min-shot", type=float, metavar="SECONDS", help="the shortest shot")

    add = add_command("search", "find the clips of a collection that match a query", json=True)
    add("collection", metavar="COLLECTION")
    add("query", nargs="+", metavar="QUERY")
    add("--top-k", type=int, default=10, metavar="N", help="the number of clips to print")

    add = add_command("review", "correct a collection's captions in a browser", config=True)
    add("collection", metavar="COLLECTION")
    add("--port", type=int, default=0, metavar="N", help="on 127.0.0.1; by default a free one")

    add = add_command("score", "score captions against references", json=True)
    add("predictions", metavar="PREDICTIONS")
    add("references", nargs="+", metavar="REFERENCES", help="annotation files or directories")
    add("--allow-missing", action="store_true", help="score even if clips lack a caption")
    add("--column", metavar="NAME", help="the column that holds the predictions")
    add("--id-column", metavar="NAME", help="the column that holds the clips' ids")
    add("--against", metavar="OTHER", help="other predictions, for a paired test")
    add("--against-column", metavar="NAME", help="the column to read in OTHER")
    add("--per-clip", type=Path, metavar="FILE", help="save each clip's scores as CSV")

    add = add_command(
        "resume", "unlock the directory after a kill, and run snakemake with ARGUMENTs"
    )
    add("arguments", nargs="*", metavar="ARGUMENT")

    add = add_command("clean", "list cached work that the config no longer reaches", config=True)
    add("--delete", action="store_true", help="remove it")
    add("--shared", action="store_true", help="even from a cache that other projects use")
    return parser


def _parse_arguments(argv: list[str]) -> dict[str, Any]:
    parsed, rest = build_parser().parse_known_args(argv)
    # argparse ends a list at the first option, as in `caption MODEL --json VIDEO`.
    separator = rest.index("--") if "--" in rest else len(rest)
    if parsed.command in ("caption", "shots") and not any(
        re.match("-.", word) for word in rest[:separator]
    ):
        parsed.names += rest[:separator] + rest[separator + 1 :]
    elif rest:
        build_parser().error(f"unrecognized arguments: {' '.join(rest)}")
    return vars(parsed)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["resume"] and argv[1:] not in (["-h"], ["--help"], []):
        argv.insert(1, "--")  # the options that follow are Snakemake's
    arguments = _parse_arguments(argv)
    command = import_module(f"capmill.cli.{arguments.pop('command')}")
    return run_program(lambda: command.run(**arguments))
