"""Claims of a paper, and the rule that decides whether the result files reproduce them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from experiments.common.pages import format_markdown_table
from experiments.common.protocols import Result, Run
from experiments.common.results import NOT_RUN, ResultStore
from experiments.common.status import format_status, list_deviations
from experiments.common.tables import format_mean_std

REPRODUCED, NOT_REPRODUCED, NOT_TESTED = "reproduced", "not reproduced", "not tested"
TOLERANCE = 1.0
"""In percentage points."""
MIN_SEEDS_FOR_SMALL_GAIN = 3
RULE = f"""\
A claim is tested if all its runs used the full protocol. It is then reproduced if our mean meets the criterion:

- An accuracy or forgetting value may be worse than the paper's by {TOLERANCE:g} point, or by two of the paper's
  standard deviations if that is more.
- A gain must be at least half of the paper's (of its lower end, for a range), or {TOLERANCE:g} point if the paper
  gives no number. Testing a gain of less than {TOLERANCE:g} point requires {MIN_SEEDS_FOR_SMALL_GAIN} seeds.
- A range over settings may exceed the paper's by {TOLERANCE:g} point.

Differences are paired by seed. For an untested claim, "ours" is from the largest size at which all its runs exist.
"""


@dataclass(frozen=True, kw_only=True)
class Claim:
    statement: str
    paper_value: str
    runs: Sequence[Run]
    compute_value: Callable[..., float]
    """Takes one result for each of `runs`, all of the same size and seed."""
    threshold: float
    is_upper_bound: bool = False
    """Whether the value must be at most `threshold`, instead of at least."""
    min_seed_count: int = 1


class Evaluation(NamedTuple):
    values: list[float]
    """One per seed."""
    verdict: str
    status: str


def get_final_accuracy(result: Result) -> float:
    return 100 * result["final_accuracy"]


def compute_accuracy_gain(result: Result, baseline_result: Result) -> float:
    return get_final_accuracy(result) - get_final_accuracy(baseline_result)


def define_value_claim(
    statement: str,
    run: Run,
    paper_value: str,
    compute_value: Callable[[Result], float] = get_final_accuracy,
    is_upper_bound: bool = False,
) -> Claim:
    """Return the claim that a metric of `run` reaches `paper_value`, which is "MEAN" or "MEAN ± STD"."""
    mean, _, std = paper_value.partition(" ± ")
    tolerance = max(TOLERANCE, 2 * float(std or 0))
    return Claim(
        statement=statement,
        paper_value=paper_value,
        runs=[run],
        compute_value=compute_value,
        threshold=float(mean) + (tolerance if is_upper_bound else -tolerance),
        is_upper_bound=is_upper_bound,
    )


def define_gain_claim(
    statement: str,
    runs: Sequence[Run],
    paper_value: str = "",
    compute_value: Callable[..., float] = compute_accuracy_gain,
) -> Claim:
    """Return the claim that the first of `runs` exceeds the second by `paper_value`: "GAIN", "MIN to MAX" or ""."""
    paper_gain = float(paper_value.partition(" to ")[0]) if paper_value else None
    return Claim(
        statement=statement,
        paper_value=paper_value or "no number",
        runs=runs,
        compute_value=compute_value,
        threshold=TOLERANCE if paper_gain is None else paper_gain / 2,
        min_seed_count=MIN_SEEDS_FOR_SMALL_GAIN if paper_gain is not None and paper_gain < TOLERANCE else 1,
    )


def define_range_claim(statement: str, runs: Sequence[Run], paper_value: str = "") -> Claim:
    """Return the claim that the final accuracies of `runs` lie within `paper_value` of each other."""

    def compute_range(*results: Result) -> float:
        return max(map(get_final_accuracy, results)) - min(map(get_final_accuracy, results))

    return Claim(
        statement=statement,
        paper_value=paper_value or "no number",
        runs=runs,
        compute_value=compute_range,
        threshold=float(paper_value or 0) + TOLERANCE,
        is_upper_bound=True,
    )


def evaluate_claim(claim: Claim, store: ResultStore) -> Evaluation:
    """Apply `RULE` to `claim`, at the largest size at which all its runs have a seed in common."""
    for size in store.sizes:
        size_store = store.restrict_to_size(size)
        by_seed = [{result["settings"]["seed"]: result for result in size_store.load(run)} for run in claim.runs]
        if seeds := sorted(set.intersection(*map(set, by_seed))):
            break
    else:
        measured_count = sum(store.get_size(run) is not None for run in claim.runs)
        return Evaluation(
            [], NOT_TESTED, f"{measured_count} of {len(claim.runs)} runs exist" if measured_count else NOT_RUN
        )
    results_by_run = [
        (run, [results[seed] for seed in seeds]) for run, results in zip(claim.runs, by_seed, strict=True)
    ]
    values = [claim.compute_value(*(results[seed] for results in by_seed)) for seed in seeds]
    status = format_status(size, results_by_run)
    if any(list_deviations(run, size, result) for run, results in results_by_run for result in results):
        return Evaluation(values, NOT_TESTED, status)
    if len(seeds) < claim.min_seed_count:
        return Evaluation(values, NOT_TESTED, f"{status} of the {claim.min_seed_count} required")
    # Compare the printed values, so that a verdict never contradicts its row.
    mean, threshold = round(fmean(values), 2), round(claim.threshold, 2)
    meets_criterion = mean <= threshold if claim.is_upper_bound else mean >= threshold
    return Evaluation(values, REPRODUCED if meets_criterion else NOT_REPRODUCED, status)


def render_claims(claims: Sequence[Claim], store: ResultStore) -> str:
    """Return the Markdown table of `claims`, followed by `RULE`."""
    rows = []
    for claim in claims:
        values, verdict, status = evaluate_claim(claim, store)
        criterion = f"{'≤' if claim.is_upper_bound else '≥'} {claim.threshold:.2f}"
        verdict = verdict if verdict == NOT_TESTED else f"**{verdict}**"
        rows.append([claim.statement, claim.paper_value, format_mean_std(values, scale=1), criterion, verdict, status])
    return f"{format_markdown_table(['claim', 'paper', 'ours', 'criterion', 'verdict', 'status'], rows)}\n{RULE}"
