import functools
import pickle
from decimal import Decimal

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotbus.resources import GPUResource, Resource, ResourceError, ResourceProfile, parse_size
from tests.resources.strategies import amounts, profiles, sizes

ZERO = ResourceProfile.ZERO
ANY = ResourceProfile.ANY
UNKNOWN = ResourceProfile.UNKNOWN
untimed = settings(deadline=None, database=None)


@untimed
@given(profiles, profiles, profiles)
def test_merge_is_commutative_and_associative_with_zero_as_identity(a, b, c):
    assert a.merge(b) == b.merge(a)
    assert hash(a.merge(b)) == hash(b.merge(a))
    assert a.merge(b).merge(c) == a.merge(b.merge(c))
    assert a.merge(ZERO) == a


@untimed
@given(profiles, profiles)
def test_subtract_undoes_merge_and_works_exactly_where_covers_holds(a, b):
    assert a.merge(b).subtract(b) == a
    assert a.subtract(a) == ZERO
    if a.covers(b):
        assert a.subtract(b).merge(b) == a
    else:
        with pytest.raises(ResourceError, match="too little"):
            a.subtract(b)


@untimed
@given(profiles, profiles, st.integers(0, 12))
def test_multiply_is_repeated_merge_and_distributes(a, b, n):
    assert a.multiply(n) == functools.reduce(ResourceProfile.merge, [a] * n, ZERO)
    assert a.merge(b).multiply(n) == a.multiply(n).merge(b.multiply(n))


@untimed
@given(profiles, profiles)
def test_covers_is_an_order_and_is_matching_is_equality(a, b):
    larger = a.merge(b)
    assert larger.covers(a) and larger.covers(larger) and a.covers(ZERO)
    assert a.covers(larger) == larger.is_matching(a) == (b == ZERO)


@untimed
@given(profiles)
def test_the_constants_absorb(a):
    assert a.merge(ANY) is ANY and a.subtract(UNKNOWN) is UNKNOWN
    assert ANY.covers(a) and ANY.is_matching(a) and a.is_matching(UNKNOWN)
    assert not UNKNOWN.covers(a)


@untimed
@given(profiles | st.sampled_from([ZERO, ANY, UNKNOWN]))
def test_a_profile_survives_msgpack_and_pickle(a):
    assert ResourceProfile.from_wire(msgpack.unpackb(msgpack.packb(a.to_wire()))) == a
    assert pickle.loads(pickle.dumps(a)) == a


@untimed
@given(amounts, amounts)
def test_a_resource_counts_as_decimals_do(a, b):
    merged = GPUResource(a).merge(Resource("gpu", b))
    assert (type(merged), merged.value) == (GPUResource, a + b)
    assert merged.subtract(GPUResource(b)) == Resource("gpu", a)
    assert GPUResource(a).multiply(3).value == a * 3
    assert GPUResource(a).covers(GPUResource(b)) == (a >= b)


@untimed
@given(sizes, st.sampled_from(["k", "kb", "Ki", " KiB", " kibibytes"]))
def test_every_spelling_of_a_unit_reads_alike(count, unit):
    assert parse_size(f"{count}{unit}") == count * 1024


def test_a_float_counts_as_it_prints_and_is_cut_at_eight_decimals():
    assert ResourceProfile(cpu=0.1).merge(ResourceProfile(cpu=0.2)).cpu == Decimal("0.3")
    assert ResourceProfile(cpu="0.123456789").cpu == Decimal("0.12345678")


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: ResourceProfile(cpu=-1),
        lambda: ResourceProfile(cpu=float("nan")),
        lambda: ResourceProfile(cpu=True),
        lambda: ResourceProfile(memory=1.5),
        lambda: ResourceProfile(extended={"cpu": 1}),
        lambda: ResourceProfile(extended={"fpga": GPUResource(1)}),
        lambda: GPUResource(float("inf")),
        lambda: GPUResource(1).merge(Resource("fpga", 1)),
        lambda: GPUResource(1).subtract(GPUResource(2)),
        lambda: ZERO.multiply(1.5),
        lambda: ZERO.merge(None),
        lambda: UNKNOWN.cpu,
    ],
)
def test_what_is_not_valid_raises_resource_error(attempt):
    with pytest.raises(ResourceError):
        attempt()
