"""The scan for races in sm_90 code, on short listings. test_compiler.py runs it on the kernels."""

import pytest

from support.wgmma import Listing

MULTIPLY = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24"  # reads R8 to R11
CLOSING = f"{MULTIPLY}, gsb0"
OTHER = "HGMMA.64x16x16.F32.BF16 R24, R12, gdesc[UR4], R24, gsb0"
UNPACK = "LOP3.LUT R9, R2, 0xff, RZ, 0xc0, !PT"
BARRIER = "BAR.SYNC.DEFER_BLOCKING 0x0"


def wait(unfinished):
    return f"WARPGROUP.DEPBAR.LE gsb0, {unfinished:#x}"


def listing(*lines):
    """Instruction n is at the address 0xn0."""
    encoding = "/* 0x000fe20000000f00 */"
    return Listing("".join(f"  /*{16 * n:04x}*/  {line} ;  {encoding}\n  {encoding}\n" for n, line in enumerate(lines)))


def numbers(races):
    return [int(race.partition(":")[0], 16) // 16 for race in races]


@pytest.mark.parametrize(
    ("lines", "racing"),
    [
        pytest.param([UNPACK, CLOSING, wait(1), "@P0 BRA 0x0", wait(0)], [0], id="in the next turn"),
        pytest.param([UNPACK, CLOSING, wait(0), "@P0 BRA 0x0"], [], id="awaited"),
        pytest.param([CLOSING, OTHER, wait(1), UNPACK], [], id="an older group has ended"),
        pytest.param([OTHER, MULTIPLY, OTHER, wait(1), UNPACK], [4], id="the newest group has not"),
        pytest.param([MULTIPLY, wait(0), UNPACK], [2], id="a wait covers only closed groups"),
        pytest.param([CLOSING, "@P0 BRA 0x30", wait(0), UNPACK], [3], id="a branch around the wait"),
        pytest.param([CLOSING, "BRA P1, 0x30", UNPACK, wait(0)], [2], id="a branch not taken"),
        pytest.param([CLOSING, "BRA 0x30", UNPACK, wait(0), UNPACK], [], id="a jump over the write"),
        pytest.param([CLOSING, "@P0 EXIT", UNPACK, "EXIT", UNPACK], [2], id="exits"),
        pytest.param([CLOSING.replace("R8, gdesc", "gdesc"), UNPACK], [], id="a factor in shared memory"),
    ],
)
def test_a_write_races_if_any_path_reaches_it_before_the_wait(lines, racing):
    assert numbers(listing(*lines).register_races()) == racing


def test_only_what_writes_the_factors_registers_races():
    writing = [
        "@!P1 MOV R11, RZ",
        "LDS.128 R8, [R2+0x10]",
        "IMAD.WIDE R7, R2, 0x4, R4",
        "LDSM.16.M88.4 R5, [R2]",
        "SHFL.BFLY PT, R10, R3, 0x1, 0x1f",
        "CS2R R7, SRZ",
        "HGMMA.64x16x16.F32.BF16 R4, gdesc[UR4], R4",
    ]
    sparing = ["MOV R12, R8", "LDS.128 R4, [R8]", "STS [R8], R9", "ISETP.GE.AND P0, PT, R8, R9, PT", "R2UR UR8, R8"]
    assert numbers(listing(CLOSING, *writing, *sparing).register_races()) == [*range(1, 1 + len(writing))]


def test_a_write_to_shared_memory_needs_a_barrier_after_the_wait():
    copy = "LDGSTS.E.BYPASS.128 [R2], desc[UR6][R4.64]"
    assert numbers(listing(CLOSING, wait(1), BARRIER, copy, "@P0 BRA 0x0").shared_memory_races()) == []
    assert numbers(listing(copy, CLOSING, BARRIER, wait(1), "@P0 BRA 0x0").shared_memory_races()) == [0]


def test_only_a_wgmma_that_can_run_again_is_in_a_loop():
    assert len(listing(OTHER, MULTIPLY, CLOSING, "@P0 BRA 0x10", OTHER).wgmmas_in_loops()) == 2
    assert listing(CLOSING, UNPACK, "@P0 BRA 0x10", "EXIT", "BRA 0x0").wgmmas_in_loops() == []
