"""Specialised warps: each check catches a seeded bug, whichever of producer and consumer the scheduler runs first."""

from contextlib import nullcontext

import numpy as np
import pytest

from qgen.errors import SimulationError
from qgen.sim import launch
from tests.sim.kernels import ptx

TILES = 5
REGISTERS = """.reg .b32 t, u, i, x, slot, phase, bar, a<4>; .reg .f32 d<4>; .reg .b64 o, b; .reg .pred p, q;
    ld.param.u64 o, [out]; mov.u32 t, %tid.x; mov.u32 u, %ctaid.x; mad.lo.u32 u, u, 384, t; mad.wide.u32 o, u, 4, o;
    mov.u32 i, 0;"""
SHARED = ".extern .shared .align 1024 .b8 s[];"
PROXY_FENCE, FENCE = "fence.proxy.async;", "wgmma.fence.sync.aligned;"
COMMIT, WAIT = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {d0, d1, d2, d3}, {a0, a1, a2, a3}, b, 1, 1, 1, 0;"
LOAD = "shl.b32 x, slot, 8; ld.shared.u32 x, [x + 8];"


def wait(barrier, parity="phase"):
    return f"{{again: mbarrier.try_wait.parity.shared.b64 q, [{barrier}], {parity}; @!q bra again;}}"


def arrive(barrier):
    return f"mbarrier.arrive.shared.b64 _, [{barrier}];"


FULL, EMPTY = "bar + 512", "bar + 528"
INIT, INVAL = f"@p mbarrier.init.shared.b64 [{FULL}], 128;", f"@p mbarrier.inval.shared.b64 [{FULL}];"
PARTS = {
    "bounds": ".maxntid 384 .minnctapersm 1",
    "full_count": 128,
    "empty_count": 256,
    "publish": "bar.sync 0;",
    "shrink": "setmaxnreg.dec.sync.aligned.u32 104;",
    "acquire": wait(EMPTY),
    "fill": "st.shared.b16 [u], x;",
    "commit": PROXY_FENCE + arrive(FULL),
    "grow": "setmaxnreg.inc.sync.aligned.u32 200;",
    "take": wait(FULL),
    "multiply": FENCE + WGMMA + COMMIT,
    "release": WAIT + arrive(EMPTY),
}


def pipeline(producer_first, **changes):
    """A producer fills stage i % 2 with i + 1, and two consumers multiply ones by each stage."""
    part = PARTS | changes
    stage = "and.b32 slot, i, 1; shl.b32 bar, slot, 3; bfe.u32 phase, i, 1, 1;"
    following = f"add.u32 i, i, 1; setp.lt.u32 p, i, {TILES};"
    roles = "@p bra consumer; bra producer;" if producer_first else "@!p bra producer; bra consumer;"
    # The last warps to reach a barrier go on first, and the consumers are last, since they wait for their registers.
    hold = "bar.sync 0;" if part["publish"] and not producer_first else ""
    body = f"""{REGISTERS}
        shl.b32 bar, t, 3; setp.lt.u32 p, t, 2;
        @p mbarrier.init.shared.b64 [{FULL}], {part["full_count"]};
        @p mbarrier.init.shared.b64 [{EMPTY}], {part["empty_count"]};
        {part["publish"]} setp.ge.u32 p, t, 128; {roles}
    producer: {part["shrink"]} {hold}
    produce: {stage} xor.b32 phase, phase, 1; {part["acquire"]}
        add.u32 x, i, 1; cvt.rn.f16.u32 x, x; mad.lo.u32 u, slot, 128, t; shl.b32 u, u, 1;
        {part["fill"]} {part["commit"]} {following} @p bra produce; ret;
    consumer: {part["grow"]} {hold}
        {"".join(f"mov.b32 a{n}, 0x3c003c00; mov.f32 d{n}, 0.0;" for n in range(4))}
    consume: {stage} mad.wide.u32 b, slot, 16, 0x80000; {part["take"]}
        {part["multiply"]} {part["release"]} {following} @p bra consume;
        st.global.f32 [o], d3;"""
    out = np.zeros((2, 384), np.float32)
    text = ptx(body, directives=part["bounds"], arch="sm_90a", before=SHARED)
    return out, launch(text, "k", 2, 384, [out], 544, count=True)


def only(condition, code):
    return f"setp.{condition}; {{@!p bra past; {code} past:}}"


ONE_OF_EACH_WARPGROUP = "and.b32 x, t, 127;" + only("eq.u32 p, x, 0", arrive(EMPTY))
RIGHT = {
    "plain": {},
    "proxy_fence_in_the_consumer": {"commit": arrive(FULL), "take": wait(FULL) + PROXY_FENCE},
    "one_thread_fences_and_arrives_for_all": {
        "full_count": 1,
        "commit": "bar.sync 1, 128;" + only("eq.u32 p, t, 0", PROXY_FENCE + arrive(FULL)),
    },
    "one_thread_releases_for_its_warpgroup": {"empty_count": 2, "release": WAIT + ONE_OF_EACH_WARPGROUP},
    "one_lane_waits_for_its_warp": {
        "take": "and.b32 x, t, 31;" + only("eq.u32 p, x, 0", wait(FULL)) + "bar.warp.sync -1;"
    },
    "one_warp_waits_twice": {"take": only("lt.u32 p, t, 160", wait(FULL)) + wait(FULL)},
    "a_peek_gives_false": {
        "commit": f"{PROXY_FENCE} mbarrier.test_wait.parity.shared.b64 q, [{FULL}], 0;" + arrive(FULL)
    },
    "an_operand_is_read_in_flight": {"multiply": FENCE + WGMMA + COMMIT + "add.u32 x, a0, 1;"},
    "an_accumulator_is_copied_in_flight": {"multiply": FENCE + WGMMA + COMMIT + "mov.b32 u, d0;"},
    "registers_set_twice": {"shrink": "setmaxnreg.dec.sync.aligned.u32 128; bar.sync 1, 128;" + PARTS["shrink"]},
    "an_mbarrier_is_made_anew": {"full_count": 1, "publish": f"{INVAL} {INIT} bar.sync 0;"},
    "a_later_group_stays_in_flight": {"release": COMMIT + WAIT.replace("0", "1") + arrive(EMPTY)},
}
REUSED = "stage reused too early"
WRONG = {
    "no_proxy_fence": ({"commit": arrive(FULL)}, "missing fence.proxy.async"),
    "proxy_fence_before_the_write": (
        {"acquire": wait(EMPTY) + PROXY_FENCE, "commit": arrive(FULL)},
        "missing fence.proxy.async",
    ),
    "proxy_fence_after_the_arrival": ({"commit": arrive(FULL) + PROXY_FENCE}, "missing fence.proxy.async"),
    "proxy_fence_before_the_wait": ({"commit": arrive(FULL), "take": PROXY_FENCE + wait(FULL)}, "missing fence.proxy"),
    "proxy_fence_in_one_thread": (
        {"commit": only("eq.u32 p, t, 0", PROXY_FENCE) + arrive(FULL)},
        "missing fence.proxy",
    ),
    "no_wgmma_fence": ({"multiply": WGMMA + COMMIT}, "missing wgmma.fence before the first"),
    "accumulator_written_after_the_fence": (
        {"multiply": FENCE + "add.f32 d1, d1, 1.0;" + WGMMA + COMMIT},
        "missing wgmma.fence after",
    ),
    "operand_written_after_the_fence_and_copied": (
        {"multiply": FENCE + "add.u32 x, a0, 0; mov.b32 a1, x;" + WGMMA + COMMIT},
        "missing wgmma.fence after",
    ),
    "accumulator_read_early": ({"release": "st.global.f32 [o], d0;" + PARTS["release"]}, "read of an accumulator"),
    "copy_of_an_accumulator_read_early": (
        {"release": "mov.b32 u, d0; st.global.b32 [o], u;" + PARTS["release"]},
        "read of an accumulator",
    ),
    "accumulator_written_early": ({"release": "mov.f32 d0, 0.0;" + PARTS["release"]}, "write to an accumulator"),
    "operand_written_early": ({"release": "add.u32 a2, t, 1;" + PARTS["release"]}, "write to an operand register"),
    "operand_overwritten_by_an_accumulator": (
        {"release": "mov.b32 a2, d0;" + PARTS["release"]},
        "write to an operand register",
    ),
    "accumulator_replaced_within_a_chain": (
        {"multiply": FENCE + WGMMA + "mov.b32 u, 0;" + WGMMA.replace("d0", "u") + COMMIT},
        "write to an accumulator",
    ),
    "no_commit": ({"multiply": FENCE + WGMMA}, REUSED),
    "wait_leaves_the_group_in_flight": ({"release": WAIT.replace("0", "1") + arrive(EMPTY)}, REUSED),
    "release_before_the_wait": ({"release": arrive(EMPTY) + WAIT}, REUSED),
    "release_before_the_product": ({"take": wait(FULL) + arrive(EMPTY), "release": WAIT}, REUSED),
    "consumer_overwrites_its_operand": ({"release": "shl.b32 x, slot, 8; st.shared.u32 [x], 0;"}, REUSED),
    "producer_does_not_wait": ({"acquire": ""}, REUSED),
    "producer_waits_after_its_write": ({"acquire": "", "fill": PARTS["fill"] + wait(EMPTY)}, f"{REUSED}|race"),
    "only_one_consumer_releases": (
        {"empty_count": 128, "release": WAIT + only("ge.u32 p, t, 256", arrive(EMPTY))},
        REUSED,
    ),
    "only_one_consumer_loads_before_it_releases": (
        {
            "release": WAIT
            + only("lt.u32 p, t, 256", arrive(EMPTY) + LOAD)
            + only("ge.u32 p, t, 256", LOAD + arrive(EMPTY))
        },
        "race.*write after the read",
    ),
    "consumer_does_not_wait": ({"take": ""}, "race|unwritten"),
    "write_after_the_arrival": ({"fill": arrive(FULL) + PARTS["fill"], "commit": PROXY_FENCE}, "race"),
    "too_few_arrivals": ({"empty_count": 257}, "deadlock.*lacks 1 of its 257 arrivals"),
    "too_many_arrivals": ({"full_count": 96}, "128 arrivals at an mbarrier whose phase lacks only 96"),
    "wrong_first_parity": ({"acquire": "xor.b32 phase, phase, 1;" + wait(EMPTY)}, "deadlock.*phase 0"),
    "parity_is_a_count": ({"take": wait(FULL, "2")}, "must be 0 or 1"),
    "unpublished_mbarrier": ({"publish": ""}, "race.*read after the write"),
    "no_mbarrier": ({"take": wait("bar")}, "no initialised mbarrier at 0x0"),
    "no_arrivals": ({"release": WAIT + f"mbarrier.arrive.shared.b64 _, [{EMPTY}], 0;"}, "between 1 and"),
    "expects_no_arrivals": ({"full_count": 0}, "between 1 and"),
    "initialised_twice": ({"publish": f"{INIT} bar.sync 0;"}, "initialised again without mbarrier.inval"),
    "invalidated_mbarrier": ({"publish": f"{INVAL} bar.sync 0;"}, "no initialised mbarrier at 0x200"),
    "overwritten_mbarrier": (
        {"publish": f"@p st.shared.u64 [{FULL}], 0; bar.sync 0;"},
        "no initialised mbarrier at 0x200",
    ),
    "one_warp_skips_the_fence": (
        {"multiply": only("ge.u32 p, t, 160", FENCE) + FENCE},
        "deadlock.*divergent warpgroup",
    ),
    "one_warp_skips_the_product": ({"multiply": FENCE + only("ge.u32 p, t, 160", WGMMA)}, "divergent warpgroup"),
    "descriptors_differ": ({"take": wait(FULL) + "mad.wide.u32 b, t, 1, b;"}, "different descriptors"),
    "operand_out_of_bounds": ({"take": wait(FULL) + "add.u64 b, b, 32;"}, "out of bounds"),
    "registers_beyond_the_pool": (
        {"shrink": "setmaxnreg.dec.sync.aligned.u32 112;"},
        "registers beyond the pool: the block would hold 65536 of 64512",
    ),
    "registers_the_wrong_way": ({"grow": "setmaxnreg.inc.sync.aligned.u32 160;"}, "wrong way from 168"),
    "registers_set_twice_without_a_barrier": (
        {"shrink": "setmaxnreg.dec.sync.aligned.u32 128;" + PARTS["shrink"]},
        "must synchronise between two setmaxnreg",
    ),
    "registers_without_bounds": ({"bounds": ""}, "ptxas ignores setmaxnreg"),
}
PLACE = r"at `.+` \(PTX line \d+\) in block \(\d, 0, 0\), thread \(\d+, 0, 0\)"
either_order = pytest.mark.parametrize("producer_first", [True, False])


@either_order
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_pipeline_passes(name, producer_first):
    out, _ = pipeline(producer_first, **RIGHT[name])
    assert (out[:, 128:] == 16 * sum(range(TILES + 1))).all()


@either_order
@pytest.mark.parametrize("name", WRONG)
def test_a_seeded_bug_is_caught(name, producer_first):
    changes, message = WRONG[name]
    with pytest.raises(SimulationError, match=message) as fault:
        pipeline(producer_first, **changes)
    assert fault.match(PLACE)


def test_the_two_orders_differ():
    for producer_first, message in ((True, "race"), (False, "unwritten")):
        with pytest.raises(SimulationError, match=message):
            pipeline(producer_first, take="")


def test_a_parked_warp_counts_its_wait_once():
    _, counters = pipeline(producer_first=False)
    assert [line.executed for line in counters.lines if "try_wait" in line.opcode] == [2 * 4 * TILES, 2 * 8 * TILES]


def test_a_wait_whose_result_is_ignored_is_refused():
    with pytest.raises(SimulationError, match=r"try_wait.*may give false, and nothing reads its result"):
        pipeline(True, take=f"{{.reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [{FULL}], phase;}}")


@pytest.mark.parametrize("is_ordered", [True, False])
def test_registers_go_back_only_after_the_others_have_had_them(is_ordered):
    """If the lender were first to take its registers back, the borrower would wait for them for ever."""
    lower, lift = (f"bar.sync {{}}, 128; setmaxnreg.{way}.sync.aligned.u32 {{}};".format for way in ("dec", "inc"))
    late = "bar.sync 3, 256;" if is_ordered else "mbarrier.test_wait.parity.shared.b64 q, [0], 0; @q trap;"
    lender = lower(1, 104) + late + lift(1, 168)
    borrower = lift(2, 232) + "bar.arrive 3, 256;" * is_ordered + lower(2, 168)
    body = f"""{REGISTERS} setp.eq.u32 p, t, 0; @p mbarrier.init.shared.b64 [0], 1; bar.sync 0;
        {in_turns(lender, borrower)}"""
    text = ptx(body, directives=".maxnreg 168", arch="sm_90a", before=SHARED)
    with nullcontext() if is_ordered else pytest.raises(SimulationError, match="after that of warpgroup 1"):
        launch(text, "k", 2, 256, [np.zeros(1)], 8)


def run_block(code):
    out = np.zeros((2, 384), np.uint32)
    launch(ptx(f"{REGISTERS} {code} st.global.u32 [o], x;", before=SHARED), "k", 2, 384, [out], 2048)
    return out


def in_turns(first, second):
    """Warpgroup 0 runs `first`, and the others run `second`."""
    return f"mov.u32 x, 0; and.b32 u, t, 127; shl.b32 u, u, 2; {only('lt.u32 p, t, 128', first)}" + only(
        "ge.u32 p, t, 128", second
    )


PUT, GET = "st.shared.u32 [u], t;", "ld.shared.u32 x, [u];"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PUT + "bar.arrive 3, 384;", "bar.sync 3, 384;" + GET),
        (PUT + "barrier.sync 3;", "barrier.sync 3, 384;" + GET),
        (PUT + "bar.sync 1, 128; ret;", "bar.sync 0;" + GET),
        (PUT + "bar.sync 3, 128; bar.arrive 4, 384;", "bar.sync 4, 384; bar.sync 3, 256;" + GET),
    ],
)
def test_warps_meet_from_different_branches(first, second):
    np.testing.assert_array_equal(run_block(in_turns(first, second))[:, 128:], [np.arange(256) % 128] * 2)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("bar.arrive 3, 384;" + PUT, "bar.sync 3, 384;" + GET, "race"),
        (PUT + "bar.sync 3, 384;", "bar.arrive 3, 384;" + GET, "race"),
        ("bar.arrive 3, 384; bar.arrive 3, 384;", "bar.sync 3, 384;", "arrives at a barrier again"),
        ("bar.arrive 3, 256;", "bar.sync 3, 384;", "different counts"),
        ("", "bar.sync 3, 128;", "256 threads arrive, and it counts 128"),
        ("", "and.b32 x, t, 128; add.u32 x, x, 256; xor.b32 x, x, 128; bar.sync 3, x;", "different counts"),
        ("and.b32 x, t, 1; bar.sync x, 128;", "", "threads of a warp name different barriers"),
        ("bar.sync 3, 100;", "", "counts whole warps"),
        ("bar.sync 2, 384;", "bar.sync 3, 384;", "deadlock: barrier 2 has only 128 of its 384.*barrier 3 has only 256"),
        ("bar.sync 3, 256;", "ret;", "deadlock: barrier 3 has only 128 of its 256"),
        ("bar.sync 3, 384;", "ret;", "deadlock: barrier 3 has only 128 of its 384"),
        ("bar.sync 3, 128;", only("ge.u32 p, t, 256", "bar.sync 3, 128;"), "after the last use of barrier 3"),
        ("bar.sync 3, 384;", "bar.red.or.pred q, 3, 384, p;", "only some of its threads reduce"),
    ],
)
def test_a_misused_named_barrier_faults(first, second, message):
    with pytest.raises(SimulationError, match=message) as fault:
        run_block(in_turns(first, second))
    assert fault.match(PLACE)


def test_a_named_barrier_counts_votes_from_different_branches():
    vote = "setp.lt.u32 q, u, 40; barrier.red.popc.u32 x, 1, 384, q;"
    assert (run_block(in_turns(vote, vote)) == 30).all()


@pytest.mark.parametrize("bug", [False, True])
def test_an_mbarrier_tracks_copies_and_no_other_writes(bug):
    start = "setp.eq.u32 p, t, 0; @p mbarrier.init.shared.b64 [1024], 128; bar.sync 0;"
    first = f"""st.shared.u32 [u + 512], t; st.global.u32 [o], t; cp.async.ca.shared.global [u], [o], 4;
        cp.async.mbarrier.arrive.noinc.shared.b64 [1024]; cp.async.wait_all; {GET}"""
    code = start + in_turns(first, wait("1024", "0") + f"ld.shared.u32 x, [u + {512 * bug}];")
    if bug:
        with pytest.raises(SimulationError, match="race"):
            run_block(code)
    else:
        np.testing.assert_array_equal(run_block(code), [np.arange(384) % 128] * 2)


def in_sequence(count, *turns):
    """Each turn is a range of threads and their code. They run in this order, though no barrier says so."""
    start = f"mov.u32 x, 0; setp.eq.u32 p, t, 0; @p mbarrier.init.shared.b64 [1024], {count}; bar.sync 0;"
    return start + "".join(
        f"sub.u32 u, t, {threads.start};" + only(f"lt.u32 p, u, {len(threads)}", code) for threads, code in turns
    )


A, B, C = range(32), range(32, 64), range(128, 160)
ARRIVE, FIRST, SECOND = arrive("1024"), wait("1024", "0"), wait("1024", "1")
TELL, HEAR = "bar.arrive 1, 64;", "bar.sync 1, 64;"
EXPECT_COPIES = "cp.async.mbarrier.arrive.shared.b64 [1024];"
# The mbarrier's count, turns that are right, turns that work only in the order in which they happen to run, the report
LUCKY = {
    "a_waiter_skips_a_phase": (
        32,
        [(A, ARRIVE + FIRST + TELL + ARRIVE), (C, HEAR + SECOND)],
        [(A, ARRIVE + FIRST + ARRIVE), (C, SECOND)],
        "wait could pass too early",
    ),
    "an_arrival_may_count_for_the_phase_before": (
        64,
        [(A, ARRIVE), (B, ARRIVE + FIRST + TELL), (C, HEAR + ARRIVE)],
        [(A, ARRIVE), (B, ARRIVE + FIRST), (C, ARRIVE)],
        "arrival could count for the phase before",
    ),
    "another_warp_of_the_warpgroup_may_miss_a_phase": (
        32,
        [(C, ARRIVE), (B, FIRST + TELL), (A, FIRST + HEAR + ARRIVE)],
        [(C, ARRIVE), (B, FIRST), (A, FIRST + ARRIVE)],
        "after warp 1's wait",
    ),
    "copies_are_expected_after_the_arrival": (
        64,
        [(A, EXPECT_COPIES + ARRIVE), (C, ARRIVE)],
        [(A, ARRIVE + EXPECT_COPIES), (C, ARRIVE)],
        "could complete before the cp.async.mbarrier.arrive",
    ),
}


@pytest.mark.parametrize("name", LUCKY)
def test_an_mbarrier_may_not_depend_on_the_order_of_warps(name):
    count, right, lucky, message = LUCKY[name]
    run_block(in_sequence(count, *right))
    with pytest.raises(SimulationError, match=message) as fault:
        run_block(in_sequence(count, *lucky))
    assert fault.match(PLACE)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (WGMMA.replace("f16.f16", "f16.bf16"), "both be f16, both bf16"),
        (WGMMA.replace("f16.f16", "f16.e4m3"), "both be f16, both bf16"),
        (WGMMA.replace("1, 1, 0;", "2, 2, 0;"), "scales must be 1 or -1"),
        (WGMMA.replace("1, 1, 0;", "1, 1, 2;"), "transposes 0 or 1"),
        (WAIT.replace("0", "-1"), "cannot be negative"),
        ("mbarrier.arrive.global.b64 _, [o];", "no .global"),
        ("mbarrier.arrive.shared.b32 _, [u];", "an mbarrier is a .b64"),
        ("cp.async.mbarrier.arrive.local.b64 [u];", "no .local"),
    ],
)
def test_a_form_that_does_not_exist_is_refused(code, message):
    with pytest.raises(SimulationError, match=message):
        launch(ptx(REGISTERS + code, arch="sm_90a"), "k", 1, 128, [np.zeros(1)])


@pytest.mark.parametrize("fence", ["fence.acquire.gpu;", "fence.release.gpu;"])
def test_a_fence_that_only_acquires_releases_nothing(fence):
    body = f""".reg .b64 count; ld.param.u64 count, [counter]; {REGISTERS}
        st.global.u32 [o], u; {fence} atom.global.add.u32 x, [count], 1;
        {only("ge.u32 p, u, 384", "ld.global.u32 x, [o + -1536];")}"""
    call = ptx(body, ".param .u64 out, .param .u64 counter"), "k", 2, 1, [np.zeros(768), np.zeros(1)]
    with pytest.raises(SimulationError, match="global memory race") if "acquire" in fence else nullcontext():
        launch(*call)


@pytest.mark.parametrize("removed", ["", "bar.sync 1, 128;", "bar.sync 2, 128;", "membar.gl;"])
def test_named_barriers_carry_a_release_and_an_acquire_between_blocks(removed):
    body = f""".reg .b64 count; ld.param.u64 count, [counter]; {REGISTERS}
        setp.ge.u32 p, t, 128; @p ret; st.global.u32 [o], t; bar.sync 1, 128;
        {only("eq.u32 p, t, 0", "membar.gl; atom.global.add.u32 x, [count], 1;")} bar.sync 2, 128;
        {only("ge.u32 p, u, 384", "ld.global.u32 x, [o + -1536]; add.u32 x, x, t; st.global.u32 [o], x;")}"""
    out = np.zeros((2, 384), np.uint32)
    call = ptx(body.replace(removed, ""), ".param .u64 out, .param .u64 counter"), "k", 2, 384
    if removed:
        with pytest.raises(SimulationError, match="global memory race"):
            launch(*call, [out, np.zeros(1, np.uint32)])
    else:
        launch(*call, [out, np.zeros(1, np.uint32)])
        np.testing.assert_array_equal(out[1, :128], 2 * np.arange(128))


@pytest.mark.parametrize(("columns", "transposed"), [(8, False), (24, True), (200, False), (256, True)])
def test_wgmma_without_a_swizzle(columns, transposed):
    """Each 8 x 8 core matrix is contiguous. The leading offset steps along the depth, and the stride across it."""
    matrix = np.random.default_rng(0).integers(-4, 5, (64 + columns, 16))
    cores = matrix.reshape(-1, 8, 2, 8).transpose((0, 2, 3, 1) if transposed else (0, 2, 1, 3))
    image = np.resize(cores.astype(np.float16), (5, 128, 8))
    layout, totals = 128 >> 4 << 16 | 256 >> 4 << 32, range(columns // 2)
    body = f""".reg .b64 in; .reg .f32 e<128>; ld.param.u64 in, [image]; {REGISTERS}
        shl.b32 u, t, 4; mad.wide.u32 in, t, 16, in;
        {"".join(f"cp.async.cg.shared.global [u + {2048 * n}], [in + {2048 * n}], 16;" for n in range(5))}
        cp.async.wait_all; {PROXY_FENCE} bar.sync 0; {FENCE}
        wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {{{", ".join(f"e{n}" for n in totals)}}},
            {layout}, {layout + 128}, 0, -1, 1, {transposed:d}, {transposed:d}; {COMMIT} {WAIT}
        {"".join(f"st.global.f32 [o + {512 * n}], e{n};" for n in totals)}"""
    out = np.zeros((columns // 2, 128), np.float32)
    text = ptx(body, ".param .u64 out, .param .u64 image", arch="sm_90a", before=SHARED)
    counters = launch(text, "k", 1, 128, [out, image], image.nbytes, count=True)
    n, t = np.indices(out.shape)
    row, column = t // 32 * 16 + t % 32 // 4 + n // 2 % 2 * 8, n // 4 * 8 + t % 4 * 2 + n % 2
    np.testing.assert_array_equal(out, -(matrix[:64] @ matrix[64:].T)[row, column])
    assert counters.wgmma_clocks == counters.mma == 64 * columns * 16 // 2048
    assert counters.shared_clocks == (image.nbytes + 2 * matrix.size) // 128
