import pytest

from qgen.codegen.prune import pruned

KERNEL = "KERNEL int run() { return used(); }\n"


@pytest.mark.parametrize(
    "unused",
    [
        "// Its comment goes too.\nINLINE int spare() { return 1; }\n",
        "template <class T, int N = 1 << 2>\nINLINE Vec<T, N> spare(T (&x)[N]) {\n  if (N < 2) {\n  }\n}\n",
        'INLINE void spare() {\n#pragma unroll\n  asm("{ //" : : "r"(\'{\'));  // {\n}\n',
        "template <class T> struct Spare;\ntemplate <> struct alignas(8) Spare<int> : Base<2> {\n private:\n};\n",
        "constexpr int A = 1, B[] = {2,\n    3};\nusing Spare = Vec<int, A>;\nenum class Kind : int { ONE };\n",
        "#define SPARE(x) \\\nx\nINLINE int spare() { return SPARE(1); }\n#undef SPARE\n",
        "INLINE int ping();\nINLINE int pong() { return ping(); }\nINLINE int ping() { return pong(); }\n",
        "// ---- A section\n//\n// It has a preface.\n\nnamespace inner {\nINLINE void spare() {}\n}  // inner\n",
    ],
)
def test_what_no_kernel_names_is_dropped(unused):
    head, tail = "namespace qgen {\nINLINE int used() { return 0; }\n", f"// ---- The kernel\n\n{KERNEL}}}\n"
    assert pruned(head + unused + tail) == head + tail


@pytest.mark.parametrize(
    "needed",
    [
        "INLINE int deep(int) { return 1; }\nINLINE int deep() { return 2; }\nINLINE int used() { return deep(); }\n",
        "template <class T> struct used {};\ntemplate <> struct used<int> { Deep deep; };\nstruct Deep {};\n",
        "constexpr int A = 1, B = 2;\nINLINE int used() { return B; }\n",
        "enum Status { DONE };\nINLINE int used() { return DONE; }\n",
        "INLINE int deep();\n#define used() deep()\n",
        "constexpr int SIZE = 1;\nstatic_assert(SIZE == 1);\n",
        "struct Real {};\nINLINE Real operator+(Real x, Real y) { return x; }\nINLINE Real::operator int() {}\n",
        "struct State {\n  int count;\n} state;\nINLINE int used() { return state.count; }\n",
        "INLINE int deep();\n#ifdef X\nINLINE int other() { return deep(); }\n#else\n#endif\n",
        'INLINE int deep();\nextern "C" inline int entry() { return deep(); }\n',
        "void begin() {}\n__attribute__((constructor)) void start() { begin(); }\n",
        "namespace inner {\n}  // inner\nusing namespace inner;\n",
        "constexpr int FIRST = 1;\ntemplate <class... T> INLINE int used(T... x) { return (x + ... + FIRST); }\n",
        "constexpr int LIMIT = 1'000;\nINLINE int used() { return 2'0 + LIMIT + 3'0; }\n",
        "// ---- A manual\n//\n// It never had code.\n\n// ---- The kernel\n\n",
    ],
)
def test_what_a_kernel_may_need_stays(needed):
    assert pruned(needed + KERNEL) == needed + KERNEL


def test_comments_strings_and_members_name_nothing():
    kernel = 'KERNEL int run(Tile tile) { return print("spare") + tile.spare(); }  // spare\n'
    assert pruned("INLINE int spare() { return 0; }\n" + kernel) == kernel
