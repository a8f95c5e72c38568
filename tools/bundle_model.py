"""Adds a finished run to the zoo, in half precision: python tools/bundle_model.py RUN NAME DESCRIPTION

Rounding changes the weights a little, so measure the bundled model, and not the run.
"""

import argparse
import hashlib
from pathlib import Path

from safetensors.torch import load_file, save

from robustbench_rl.specs.cards import read_card, write_card

MODELS = Path(__file__).parents[1] / "models"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("name")
    parser.add_argument("description")
    parser.add_argument("--eps", type=float, nargs="+", help="The default grid, where eps is not in 1/255.")
    args = parser.parse_args()
    if (path := MODELS / f"{args.name}.toml").exists():
        parser.error(f"{args.name} is taken, and a name never gets other weights.")
    card = read_card(args.run / "model.toml")
    weights = save({key: value.half() for key, value in load_file(args.run / "model.safetensors").items()})
    changes = {"description": args.description, "sha256": hashlib.sha256(weights).hexdigest()}
    path.with_suffix(".safetensors").write_bytes(weights)
    write_card(path, card.model_copy(update=changes | {"eps": tuple(args.eps) if args.eps else card.eps}))


if __name__ == "__main__":
    main()
