"""Each operation on lanes, against NumPy."""

import itertools
import operator
import platform
import re

import numba
import numpy as np
import pytest

from dustsep.kernels import lanes
from dustsep.kernels.functions import exp
from dustsep.kernels.jit import FAST_MATH
from dustsep.kernels.lanes import WIDTH, load, repeat, store, where
from dustsep.kernels.unroll import unrolled

# As `kernel`, but with no cache, which would miss a change to what these tests call.
compiled = numba.njit(fastmath=FAST_MATH, error_model="numpy")

LIMITS = np.finfo(float)
EDGES = [0.0, 1.0, -1.0, 0.1, -2.5, 3.0, 1e300, -1e-300, 5e-324, np.inf, -np.inf, np.nan]
LEFT, RIGHT = np.array(list(itertools.product(EDGES, EDGES))).T.copy()
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


def on_lanes(function, first, second=0.0):
    """Apply a function of two lanes to arrays of any length."""
    function, count = compiled(function), len(first)

    @compiled
    def apply(first, second, result):
        for start in range(0, len(result), WIDTH):
            store(result, start, function(load(first, start), load(second, start)))

    result = np.empty(count + -count % WIDTH)
    apply(np.resize(first, len(result)), np.resize(second, len(result)), result)
    return result[:count]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"]
)
def test_arithmetic(name):
    operation = getattr(operator, name)
    result = on_lanes(lambda x, y: operation(x, y), LEFT, RIGHT)
    np.testing.assert_array_equal(result, operation(LEFT.copy(), RIGHT))


def test_numbers_mix_with_lanes_on_either_side():
    def mixed(x, y):
        return (3 - x) / 4 - 0.5 / (y - np.float32(2))

    np.testing.assert_allclose(on_lanes(mixed, LEFT, RIGHT), mixed(LEFT, RIGHT), rtol=1e-15)


def test_sums_keep_the_order_in_which_they_are_written():
    values, rounder = np.linspace(-3, 3, 17), 1.5 * 2.0**52
    rounded = on_lanes(lambda x, _: (x + rounder) - rounder, values)
    np.testing.assert_array_equal(rounded, np.rint(values))


@pytest.mark.parametrize(
    "condition",
    [lambda x, y: x < y, lambda x, y: x > y, lambda x, y: (x > 0) & (0.1 < y)],  # noqa: SIM300
    ids=["less", "greater", "both"],
)
def test_comparisons_are_false_for_nan_and_where_ignores_the_other_side(condition):
    choose = compiled(condition)
    result = on_lanes(lambda x, y: where(choose(x, y), x, 7), LEFT, RIGHT)
    np.testing.assert_array_equal(result, np.where(condition(LEFT, RIGHT), LEFT, 7))


@pytest.mark.parametrize("name", ["sqrt", "log"])
def test_roots_and_logarithms(name):
    function = getattr(lanes, name)
    result = on_lanes(lambda x, _: function(x), EDGES)
    np.testing.assert_allclose(result, getattr(np, name)(EDGES), rtol=1e-15)


def test_a_normal_number_splits_into_mantissa_and_exponent():
    values = np.array([LIMITS.tiny, LIMITS.max, 1, 2, np.nextafter(2, 0), 0.1, 3e-200, 7e123])
    fraction, power = np.frexp(values)
    np.testing.assert_array_equal(on_lanes(lambda x, _: lanes.mantissa(x), values), 2 * fraction)
    np.testing.assert_array_equal(on_lanes(lambda x, _: lanes.exponent(x), values), power - 1)


def test_shifting_the_exponent_multiplies_by_a_power_of_two():
    powers = np.arange(-1000, 1001, 125)
    values = np.random.default_rng(0).normal(size=len(powers))
    result = on_lanes(lambda x, n: lanes.shift_exponent(x, n), values, powers + 1.5 * 2.0**52)
    np.testing.assert_array_equal(result, np.ldexp(values, powers))


def test_exp_is_accurate_has_a_floor_and_keeps_nan():
    worst = (np.arange(-430, 1009) + 0.5) * np.log(2)  # where the series reaches furthest
    values = np.concatenate([np.linspace(-310, 699.9, 5001), worst, [0, -1e300, -np.inf, np.nan]])
    result = on_lanes(lambda x, _: exp(x), values)
    np.testing.assert_allclose(result, np.exp(np.maximum(values, -300)), rtol=1e-11)


@pytest.mark.parametrize("extra", [[], [np.nan], [np.inf], [np.inf, -np.inf]])
def test_total(extra):
    values = np.append(extra, np.random.default_rng(1).uniform(1, 2, WIDTH))[:WIDTH]
    result = on_lanes(lambda x, _: repeat(lanes.total(x)), values)
    np.testing.assert_allclose(result, np.full(WIDTH, values.sum()), rtol=1e-14)


@compiled
def copy(source, start, target, place):
    lanes.prefetch(source, start + 100 * WIDTH)
    lanes.prefetch_near(source, start + 100 * WIDTH)
    store(target, place, load(source, start))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loads_and_stores_use_any_flat_index_and_touch_nothing_else(dtype):
    source = np.resize(EDGES, (3, WIDTH)).astype(dtype)
    target, expected = np.full((2, 2, WIDTH), 9.0)
    copy(source, WIDTH + 1, target, 3)
    expected.flat[3 : 3 + WIDTH] = source.flat[WIDTH + 1 : 2 * WIDTH + 1]
    np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (np.zeros(2 * WIDTH)[::2], np.zeros(WIDTH)),
        (np.zeros(WIDTH, np.int64), np.zeros(WIDTH)),
        (np.zeros(WIDTH), np.zeros(4 * WIDTH)[::2]),
        (np.zeros(WIDTH), np.zeros(2 * WIDTH, np.float32)),
    ],
    ids=["strided source", "integer source", "strided target", "float32 target"],
)
def test_arrays_that_would_be_misread_do_not_compile(source, target):
    with pytest.raises(numba.TypingError):
        copy(source, 0, target, 0)


def test_has_bits_wants_every_bit():
    @compiled
    def mark(flags, bits, result):
        for start in range(0, len(flags), WIDTH):
            store(result, start, where(lanes.has_bits(flags, start, bits), 1.0, 0.0))

    flags, result = np.arange(256, dtype=np.uint8), np.empty(256)
    for bits in (0, 1, 6, 128, 255):
        mark(flags, bits, result)
        np.testing.assert_array_equal(result, flags & bits == bits)


def test_is_all_wants_every_lane():
    values = np.vstack([np.ones(WIDTH), 1 - np.eye(WIDTH)])
    result = on_lanes(lambda x, _: repeat(int(lanes.is_all(x > 0.5))), values.ravel())
    assert result[::WIDTH].tolist() == [1] + [0] * WIDTH


def test_zeros_start_at_zero_and_scratch_keeps_its_values():
    @compiled
    def gather(rows, places, result):
        sums, kept, ends = lanes.zeros(len(result)), lanes.scratch(len(rows)), lanes.scratch(2)
        for row in range(len(rows)):
            kept[row] = load(rows, row * WIDTH)
        ends[0], ends[1] = kept[0], kept[len(rows) - 1]
        for row in range(len(rows)):
            sums[places[row]] += kept[row]
        sums[0] += ends[0] - ends[1]
        for place in range(len(result)):
            store(result, place * WIDTH, sums[place])

    rows, places = np.random.default_rng(2).normal(size=(5, WIDTH)), np.array([3, 1, 3, 1, 3])
    result, expected = np.zeros((2, 4, WIDTH))
    np.add.at(expected, places, rows)
    expected[0] = rows[0] - rows[-1]
    for _ in range(2):  # the second call finds the first one's sums on the stack
        gather(rows, places, result)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("integers", [(), (4,), (7, -2, 0, 5)])
def test_element_indexes_a_tuple_even_if_it_is_empty(integers):
    @compiled
    def listed(integers):
        result = np.empty(len(integers), np.intp)
        for index in range(len(integers)):
            result[index] = lanes.element(integers, index)
        return result

    assert tuple(listed(integers)) == integers


@unrolled
def solve_lower(size, matrix, right, result):
    for i in range(size):
        known = right[i]
        for j in range(i):
            known -= matrix[size * i + j] * result[j]
        result[i] = known * (1.0 / matrix[size * i + i])
    for i in range(size):
        result[i] = result[i] + 0.5


@pytest.mark.parametrize("size", [0, 1, 4])
def test_unrolled_loops_solve_a_triangular_system_in_each_lane(size):
    @compiled
    def solve(sized, matrices, vectors):
        matrix, right, result = lanes.scratch(16), lanes.scratch(4), lanes.scratch(4)
        for index in range(len(sized) ** 2):
            matrix[index] = load(matrices, index * WIDTH)
        for index in range(len(vectors)):
            right[index] = result[index] = load(vectors, index * WIDTH)
        solve_lower(sized, matrix, right, result)
        for index in range(len(vectors)):
            store(vectors, index * WIDTH, result[index])

    random = np.random.default_rng(3)
    matrices, vectors = random.uniform(1, 2, (size, size, WIDTH)), random.normal(size=(4, WIDTH))
    vectors[0, 1] = np.nan  # which must stay in its own lane
    expected, lower = vectors.copy(), np.tril(np.moveaxis(matrices, -1, 0))
    expected[:size] = np.linalg.solve(lower, vectors[:size].T[..., None])[..., 0].T + 0.5
    solve((0,) * size, matrices, vectors)
    np.testing.assert_allclose(vectors, expected, atol=1e-13)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads the names of x86 registers")
def test_only_the_wider_lanes_use_avx512():
    @compiled
    def square(values):
        store(values, 0, load(values, 0) * load(values, 0))

    square(np.ones(WIDTH))
    (assembly,) = square.inspect_asm().values()
    assert bool(re.search(r"%zmm|%[xy]mm(1[6-9]|[23]\d)", assembly)) == (WIDTH == 16)
