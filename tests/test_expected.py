"""The reference and the comparison, against examples small enough to read."""

import arrays
import expected
import numpy as np
from expected import Tokens


def tokens(values, ids, weights):
    return Tokens(np.float32(values)[:, None], np.int32(ids), np.float32(weights))


SENDERS = [tokens([1, 2], [[2, 0], [2, 3]], [[1, 2], [3, 4]]), tokens([3], [[-1, 0]], [[np.nan, 5]])]


def test_expert_layout():
    fields, factors = expected.batch(SENDERS, rank=0, local_experts=3, align=3)
    assert fields["x"].ravel().tolist() == [1, 3, 0, 1, 2, 0]
    assert (fields["counts"].tolist(), fields["group_sizes"].tolist()) == ([2, 0, 2], [3, 0, 3])
    np.testing.assert_array_equal(factors, [1, 1, np.nan, 3, 3, np.nan])


def test_token_layout():
    fields, factors = expected.batch(SENDERS, rank=1, local_experts=3, layout="token")
    lists = {name: value.tolist() for name, value in fields.items()}
    assert lists == {"x": [[2]], "expert_ids": [[-1, 0]], "weights": [[0, 4]], "count": [1]}
    assert factors.tolist() == [16]


def test_output():
    outputs = [expected.output(sender, 3, np.float32).ravel().tolist() for sender in SENDERS]
    assert outputs == [[1 * (3 + 2), 2 * (9 + 16)], [3 * 5]]


def test_quantize():
    x = np.zeros((1, 136), np.float32)
    x[0, :4] = 896, -2, np.inf, np.nan
    quantized = expected.quantize(Tokens(x, None, None))
    np.testing.assert_array_equal(quantized.x[0, :5].astype(np.float32), [448, -1, np.nan, np.nan, 0])
    assert quantized.scales[0, 0] == 2 and 0 < quantized.scales[0, 1] < 1e-30


def test_difference_sees_all_but_the_kind_of_nan():
    one = np.float32([1, np.nan, 0])
    assert not arrays.difference("x", np.float32([1, -np.nan, 0]), one)
    assert not arrays.difference("x", np.float32([1, np.nan, -0.0]), one, signed_zeros=False)
    for other in ([1 + 2**-23, np.nan, 0], [1, 0, 0], [1, np.nan, -0.0], [1, np.nan]):
        assert arrays.difference("x", np.float32(other), one)
