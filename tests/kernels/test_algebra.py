"""The products of padded matrices, against NumPy."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dustsep.kernels.algebra import add_to_triangle, multiply, pad, padded_zeros, take_product
from dustsep.kernels.lanes import WIDTH

sizes = st.integers(0, 2 * WIDTH + 3)


@numba.njit
def products(whole, left, right, product, difference):
    multiply(left, right, product)
    take_product(whole, left, right, difference)


@numba.njit
def triangle(out, factor, a, b, c, d):
    add_to_triangle(out, factor, a, b, c, d)


def random_matrices(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape) for shape in shapes]


@given(sizes, sizes)
def test_padded_zeros_have_whole_lanes_that_start_a_cache_line(rows, columns):
    zeros = padded_zeros(rows, columns)
    np.testing.assert_array_equal(zeros, pad(np.zeros((rows, columns))), strict=True)
    assert zeros.shape[1] in range(columns, columns + WIDTH)
    assert zeros.shape[1] % WIDTH == 0
    assert zeros.size == 0 or zeros.ctypes.data % 64 == 0


@given(sizes, sizes, sizes)
def test_products_fill_their_own_rows_and_no_more(rows, inner, columns):
    whole, left, right = random_matrices((rows, columns), (rows + 1, inner + 1), (inner, columns))
    product, difference = pad(np.ones((2, rows + 1, columns)))
    products(pad(whole), left, pad(right), product[:rows], difference[:rows])
    expected = left[:rows, :inner] @ right
    for found, wanted in ((product, expected), (difference, whole - expected)):
        assert found == pytest.approx(pad(np.vstack([wanted, np.ones(columns)])), abs=1e-12)


@given(sizes, sizes, sizes)
def test_the_triangle_gains_a_product_of_products(size, inner, narrow):
    narrow = min(narrow, size)
    start, a, b, c, d = random_matrices(
        (size, size), (size, inner), (inner, size), (size, 3), (3, size)
    )
    b[:, narrow:], found = 0, pad(start)
    triangle(found, -2.0, a, pad(b[:, :narrow]), c, pad(d))
    expected = start - 2 * (a @ b) * (c @ d)
    assert np.tril(found[:, :size]) == pytest.approx(np.tril(expected), abs=1e-11)
