"""Time functions in interleaved order, so that noise affects them equally, and print ratios."""

import statistics
import time
from collections.abc import Callable, Sequence


def measure_interleaved(
    *functions: Callable[[], object],
    seconds: float = 2,
    max_repeats: int = 15,
    warm_each: bool = False,
) -> list[float]:
    """Return the median duration of each of `functions`, in seconds.

    A function is no longer called after its total time reaches `seconds`. With `warm_each`, an
    untimed call precedes each timed call, so that the previous function's threads stop spinning.
    """
    for function in functions:
        function()
    all_durations: list[list[float]] = [[] for _ in functions]
    for _ in range(max_repeats):
        for function, durations in zip(functions, all_durations):
            if sum(durations) < seconds:
                if warm_each:
                    function()
                start = time.perf_counter()
                function()
                durations.append(time.perf_counter() - start)
    return [statistics.median(durations) for durations in all_durations]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table."""
    lines = [" | ".join(map(str, row)) for row in (header, ["---"] * len(header), *rows)]
    print("", *(f"| {line} |" for line in lines), "", sep="\n", flush=True)


def report_ratio(
    title: str, ratio: float, minimum: float | None = None, maximum: float | None = None
) -> None:
    is_met = ratio >= minimum if minimum is not None else maximum is not None and ratio <= maximum
    goal = f"at least {minimum}" if minimum is not None else f"at most {maximum}"
    print(f"{title}: {ratio:.3g} (goal {goal}: {'met' if is_met else 'MISSED'})", flush=True)
