"""Runs drills on real servers of a Hugging Face checkpoint, which it copies before it damages it.
Other flags go on to `moe-jax serve`. With Granite on two cores, all take about 40 minutes."""

import argparse
import importlib
import tempfile

DRILLS = ("health", "qos", "tenants", "rollout", "compress")

if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/drill", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", action="append", choices=DRILLS)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--scale", type=float, default=1, help="of the amounts of text; default 1")
    options, flags = parser.parse_known_args()

    from subject import Subject  # Slow, so only once the flags are good.

    with tempfile.TemporaryDirectory() as work:
        subject = Subject(options.model, work, flags)
        for name in options.only or DRILLS:
            print(name, flush=True)
            importlib.import_module(name).drill(subject, options.scale)
