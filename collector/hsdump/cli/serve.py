import argparse
import os

from hsdump.cli.flags import add_flags, read_flags
from hsdump.common.terminal import log
from hsdump.engines.vllm.serving import ServeConfig, server_process

PASSES_UNKNOWN_FLAGS = True


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServeConfig, positional="model")
    parser.epilog = "Give the model first. Flags not listed here, and all after --, go to vLLM."


def execute(args: argparse.Namespace) -> int:
    config = read_flags(args, ServeConfig)
    command, environment = server_process(config)
    if config.no_final_state:
        log("With --no-final-state this server skips blocks: it can dump, but not generate.")
    os.execve(command[0], command, environment)
