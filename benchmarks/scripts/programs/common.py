"""What the scripts share. Each prints "val loss" as it goes, and "result VALID TEST" at its end."""

import argparse

import torch


def start(rate, data):
    """The rate from the command line, and the training, validation and test parts of some data."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=rate)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    return arguments.lr, *torch.load(f"{data}.pt")


def batches(rows, size):
    """One shuffled pass, without the last short batch."""
    order = torch.randperm(len(rows[0]))
    for first in range(0, len(order) - size + 1, size):
        yield [column[order[first : first + size]] for column in rows]


@torch.no_grad()
def score(model, loss, rows):
    model.eval()
    value = float(loss(*rows))
    model.train()
    return value
