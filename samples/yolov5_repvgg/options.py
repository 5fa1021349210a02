"""The command-line options that training and export share."""

import argparse

from anchors import STRIDES
from model import ACTIVATIONS


def add_model_options(parser: argparse.ArgumentParser, width: float, size: int) -> None:
    parser.add_argument("--width", type=positive_number, default=width, help="1 is YOLOv5s6's (default %(default)s)")
    parser.add_argument("--activation", choices=ACTIVATIONS, default="silu")
    parser.add_argument("--size", type=image_size, default=size, help="the input's side (default %(default)s)")
    parser.add_argument("--seed", type=int, default=0)


def positive_integer(text: str) -> int:
    positive_number(text)
    return int(text)


def positive_number(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return float(text)


def image_size(text: str) -> int:
    if positive_integer(text) % STRIDES[-1]:
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of the coarsest stride, {STRIDES[-1]}")
    return int(text)
