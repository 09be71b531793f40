"""Print the figures of docs/memory.md: `python -m benchmarks.cost [part ...]`."""

import argparse

import torch

from benchmarks.cost import memory, timing

PARTS = {
    part.__name__: part
    for part in (
        *(memory.device, memory.host, timing.large_model, timing.checkpoints),
        *(timing.validation, timing.many_epochs, timing.one_step),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    torch.set_num_threads(1)
    for name in names:
        for what, figure in PARTS[name]().items():
            print(f"{what:<52}{figure:8.2f}", flush=True)


if __name__ == "__main__":
    main()
