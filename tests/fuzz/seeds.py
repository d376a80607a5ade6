"""The command line of the generators that check one seed at a time: `FIRST COUNT [DEVICE]`."""

import sys


def main(check, default_device):
    first_seed, count = int(sys.argv[1]), int(sys.argv[2])
    device = sys.argv[3] if sys.argv[3:] else default_device
    failures = 0
    for seed in range(first_seed, first_seed + count):
        try:
            check(seed, device)
        except AssertionError as error:
            failures += 1
            print(error, repr(error.__cause__ or "wrong values")[:600], sep="\n", flush=True)
    print(f"{count} programs, {failures} fail")
    sys.exit(bool(failures))
