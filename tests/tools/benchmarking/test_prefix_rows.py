import math
import random

import pytest

from treadle_tools.benchmarking.prefix_rows import pack


@pytest.mark.parametrize("branches", [True, False])
@pytest.mark.parametrize("window", [math.inf, 3, 6])
def test_each_token_sees_what_it_would_in_its_own_sequence(branches, window):
    rng = random.Random(0)
    for _ in range(200):
        sequences = [rng.choices(range(2), k=rng.randint(1, 8)) for _ in range(rng.randint(1, 12))]
        rows = pack(sequences, rng.randint(0, 20), branches, window)
        assert sorted(number for row in rows for number in row.paths) == list(range(len(sequences)))
        for row in rows:
            assert branches or row.is_plain
            ends = row.ends()
            for number, path in row.paths.items():
                assert [row.tokens[place] for place in path] == sequences[number]
                for position, place in enumerate(path):
                    seen = [j for j in range(place + 1) if place < ends[j] and place - j < window]
                    assert seen == path[max(0, position + 1 - window) : position + 1]
                    assert row.positions[place] == position


def test_a_shared_context_is_computed_once():
    [row] = pack([[1, 2, 4, 5], [6], [1, 2, 3]], room=10)
    assert row.tokens == [1, 2, 3, 4, 5, 6]
