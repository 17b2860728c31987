"""Put frames in time order by the counters and timestamps in their names."""

import re
from collections import defaultdict

# A minus is a sign only before a decimal, and where it cannot be a hyphen between two words.
NUMBER = re.compile(r"((?:(?<![^_=])-(?=\d+\.\d))?\d+(?:\.\d+)*)")


def sort_by_frame_number(names: list[str]) -> list[str]:
    """Sort file names by their numbers: 9.jpg precedes 10.jpg, and 1.25.jpg precedes 1.5.jpg."""
    keys: list[list] = [NUMBER.split(name.rpartition(".")[0].replace(",", ".")) for name in names]
    keys_by_index = defaultdict(list)  # the names that have a first number, a second one, and so on
    for key in keys:
        for index in range(1, len(key), 2):
            keys_by_index[index].append(key)
    for index, members in keys_by_index.items():
        for key, value in zip(members, _compute_sort_keys([key[index] for key in members]), strict=True):
            key[index] = value
    return [name for _, name in sorted(zip(keys, names, strict=True))]


def _compute_sort_keys(numbers: list[str]) -> list[tuple[int, ...]]:
    """Sort keys for the numbers at one index in the names, such as 7, 1.25 or 12.30.05.5."""
    depth = max(number.count(".") for number in numbers)
    if not depth:
        return [(int(number),) for number in numbers]
    rows = [(number.lstrip("-") + ".0" * (depth - number.count("."))).split(".") for number in numbers]
    # Decimals of varying length have no trailing zeros, so take1.9 beside take1.10 has a counter after its point.
    tails = [row[-1] for row in rows if row[-1] != "0"]
    counts = any(tail.endswith("0") for tail in tails) and not any(tail.startswith("0") for tail in tails)
    width = 0 if counts else max(map(len, tails), default=0)
    signs = [-1 if number.startswith("-") else 1 for number in numbers]
    return [
        tuple(sign * int(digits) for digits in (*row[:-1], row[-1].ljust(width, "0")))
        for sign, row in zip(signs, rows, strict=True)
    ]
