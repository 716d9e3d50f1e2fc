"""`triptych X` is `python -m launch.X`."""

import argparse
import importlib
import sys
from importlib.metadata import version

COMMANDS = {
    "serve": "start the pools and the HTTP server",
    "frontend": "serve HTTP for the engines at a broker",
    "generate": "make an image or a video, or one for each prompt in a file",
    "status": "show a running server's queue and pools",
    "check": "say whether a model splits, resumes and batches",
    "plan": "recommend pool sizes for a load and a latency target",
}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        importlib.import_module(f"launch.{sys.argv[1]}").main(sys.argv[2:])
        return
    parser = argparse.ArgumentParser(prog="triptych", description="Serve diffusers pipelines.")
    parser.add_argument("--version", action="version", version=version("triptych-serve"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args()


if __name__ == "__main__":
    main()
