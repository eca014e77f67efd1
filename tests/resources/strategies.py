from decimal import Decimal

from hypothesis import strategies as st

from slotbus.resources import ResourceProfile

amounts = st.one_of(st.integers(0, 8), st.integers(0, 10**13).map(lambda n: Decimal(n).scaleb(-8)))
sizes = st.one_of(st.integers(0, 3), st.integers(0, 2**50))
profiles = st.builds(
    ResourceProfile,
    cpu=amounts,
    memory=sizes,
    off_heap=sizes,
    managed=sizes,
    network=sizes,
    extended=st.dictionaries(st.sampled_from(["gpu", "fpga", "lizenz-ü"]), amounts),
)
