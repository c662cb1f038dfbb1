"""Execute as many of the papers' missing runs as fit in a time limit, in order of priority.

The order is: MUC's four methods on CIFAR-100, ESN with the authors' recipe, the ablations, more seeds of those, the
papers' other runs, and Avalanche's strategies. The next call resumes the interrupted run from its last finished epoch
(Avalanche's strategies: stage). Runs whose data is unavailable are skipped and listed. The models and the cache that
this command creates are deleted once they are not needed, so only the result files remain.
"""

import math
import sys
from collections.abc import Sequence

from experiments.common.cli import create_parser, create_runner
from experiments.common.comparisons import is_comparison_run
from experiments.common.experiment import SCRIPT_NAMES, load_experiment
from experiments.common.job_queue import Job, QueueReport, execute_jobs
from experiments.common.protocols import create_authors_esn_run, create_muc_run, create_no_anchor_variant

MAIN_RUNS = [
    *(create_muc_run(method) for method in ("lwf", "muc-lwf", "mas", "muc-mas")),
    create_authors_esn_run(),
    create_no_anchor_variant(create_authors_esn_run()),
]
ABLATION_SCRIPT_NAMES = [
    # These analyze the models of the main runs, and train only if those models are missing.
    *("muc_table2", "muc_figure4", "muc_figure6", "muc_figure7"),
    *("esn_table5", "esn_table6", "muc_table4", "muc_table5", "muc_table3", "esn_table7"),
]
PAPER_SCRIPT_NAMES = [name for name in SCRIPT_NAMES if "_table" in name or "_figure" in name]


def list_jobs() -> list[Job]:
    """Return each seed of each run of the papers' tables and figures, in order of priority."""
    ablation_runs = [run for name in ABLATION_SCRIPT_NAMES for run in load_experiment(name).runs]
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(run.name for run in MAIN_RUNS + ablation_runs))}
    jobs = {
        (run.name, seed): Job(run, seed)
        for experiment in map(load_experiment, PAPER_SCRIPT_NAMES)
        for run in experiment.runs
        for seed in range(experiment.seed_count)
    }

    def get_priority(job: Job) -> tuple[bool, bool, int, int]:
        return is_comparison_run(job.run), job.run.name not in ranks, job.seed, ranks.get(job.run.name, 0)

    return sorted(jobs.values(), key=get_priority)


def format_report(report: QueueReport) -> str:
    lines = [f"Finished: {job.label}" for job in report.finished]
    for error, jobs in report.skipped.items():
        lines.append(f"Skipped ({error}): {', '.join(dict.fromkeys(job.run.name for job in jobs))}")
    lines += [f"Failed: {job.label}" for job in report.failed]
    lines.append(f"Runs without a result file: {len(report.pending)}.")
    if report.reached_time_limit:
        lines.append("The time limit was reached. Run the same command again to resume.")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__, "full")
    parser.add_argument("--minutes", type=float, required=True, metavar="N", help="the time limit")
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < math.inf:
        parser.error(f"--minutes must be positive and finite, got {options.minutes}")
    report = execute_jobs(create_runner(options), list_jobs(), 60 * options.minutes)
    print(format_report(report))
    if report.failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
