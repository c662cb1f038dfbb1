"""Regenerate the tables of docs/performance.md from the result file: python -m benchmarks.page"""

import json
from pathlib import Path
from typing import Any

from experiments.common.pages import format_markdown_table, replace_blocks

ROOT = Path(__file__).parent.parent
PAGE_PATH = ROOT / "docs/performance.md"

SPEEDUP_LABELS = {
    "stream": ("ESN, complete stream, ViT-B/16", "reference implementation"),
    "command-line": ("ESN, command line, ViT-Ti", "reference implementation"),
    "head-step": ("ESN head training step, 197 tokens", "timm's class attention"),
    "head-step-24": ("ESN head training step, 24 tokens (default)", "timm's class attention"),
    "lwf-epoch": ("MUC-LwF epoch", "Avalanche's `LwF`"),
    "mas-epoch": ("MUC-MAS epoch", "Avalanche's `MAS`"),
    "second-phase": ("MUC second phase", "extractor on every batch"),
    "importance": ("MUC-MAS importance, four classifiers", "per-image loop"),
}
"""Labels of the code path and of its baseline, keyed by measurement name."""

type Entries = dict[str, dict[str, Any]]
"""The entries of a result file, keyed by measurement name."""


def get_result_path(device_type: str) -> Path:
    return ROOT / f"benchmarks/results/{device_type}.json"


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def format_peak_memory(entry: dict[str, Any], implementation: str = "ours") -> str:
    peak_bytes = entry["peak_memory_bytes"].get(implementation)
    return "same process" if peak_bytes is None else f"{peak_bytes / 1e9:.2f} GB"


def format_overhead(entry: dict[str, Any], baseline_label: str) -> str:
    return f"{1 / entry['ratio'] - 1:.1%} more time than {baseline_label}"


def format_speedup_table(entries: Entries) -> str:
    rows = []
    for name, labels in SPEEDUP_LABELS.items():
        entry = entries[name]
        durations = [format_duration(entry["figures"][implementation]) for implementation in ("baseline", "ours")]
        peak_memory = [format_peak_memory(entry, implementation) for implementation in ("baseline", "ours")]
        rows.append([*labels, *durations, f"**{entry['ratio']:.1f}×**", *peak_memory])
    header = ["code path", "baseline", "baseline time", "our time", "speedup", "baseline memory", "our memory"]
    return format_markdown_table(header, rows)


def format_breakdown_table(entries: Entries) -> str:
    reference, uncached, cached = (entries["stream"]["figures"][name] for name in ("baseline", "uncached", "ours"))
    rows = [
        ["reference implementation", format_duration(reference), ""],
        ["same algorithm, optimized: `ESN(views=None)`", format_duration(uncached), f"{reference / uncached:.1f}×"],
        ["one cached view per image: `ESN()`", format_duration(cached), f"{uncached / cached:.1f}×"],
    ]
    return format_markdown_table(["complete stream", "time", "speedup over the previous row"], rows)


def format_limits_table(entries: Entries) -> str:
    warm_cache, search, encoding = entries["warm-cache"], entries["temperature-search"], entries["encoding"]["figures"]
    images_per_second = encoding["images"] / encoding["ours"]
    rows = [
        [
            "ESN on a warm cache, all of CIFAR-100",
            f"{warm_cache['figures']['ours'] / 60:.1f} min, {format_peak_memory(warm_cache)}",
        ],
        ["temperature search", f"{format_duration(search['figures']['ours'])}, {format_peak_memory(search)}"],
        ["encoding from image files, ViT-B/16", f"{images_per_second:.1f} images/s"],
    ]
    for weights in ("plain", "packed"):
        if peak_flops := encoding.get(f"{weights}_flops"):
            label = f"encoding FLOP/s relative to a matrix product, {weights} weights ({peak_flops / 1e9:.0f} GFLOP/s)"
            rows.append([label, f"{images_per_second * encoding['flops_an_image'] / peak_flops:.0%}"])
    for stage_count in (10, 100):
        for batch_size in (1, 128):
            overhead = format_overhead(entries[f"prediction-{stage_count}-{batch_size}"], "the backbone")
            rows.append([f"prediction with {stage_count} stages, batch size {batch_size}", overhead])
    rows.append(["ESNPlus, 2 stages of 300 images, ViT-B/16, empty cache", format_overhead(entries["plus"], "ESN")])
    return format_markdown_table(["code path", "measured"], rows)


def format_growth_table(entries: Entries) -> str:
    sizes = {"usual": "2 stages of 250 images", "images": "2 stages of 2,500", "stages": "20 stages of 250"}
    rows = [
        [label, *(f"{format_duration(entry['figures'][size])}, {format_peak_memory(entry, size)}" for size in sizes)]
        for label, entry in (("ESN", entries["esn-growth"]), ("MUC-LwF", entries["muc-growth"]))
    ]
    return format_markdown_table(["method", *sizes.values()], rows)


def render_page() -> str:
    """Return the text of the page, with its generated blocks updated from the CPU result file."""
    result = json.loads(get_result_path("cpu").read_text())
    machine = "Measured on {device}: {cpu} ({cpu_instructions}), {threads} threads, {precision}, torch {torch}.\n"
    blocks = {
        "machine": machine.format(**result["hardware"], **result["versions"]),
        "ratios": format_speedup_table(result["paths"]),
        "breakdown": format_breakdown_table(result["paths"]),
        "limits": format_limits_table(result["paths"]),
        "growth": format_growth_table(result["paths"]),
    }
    return replace_blocks(PAGE_PATH.read_text(encoding="utf-8"), blocks)


def main() -> None:
    PAGE_PATH.write_text(render_page(), encoding="utf-8")


if __name__ == "__main__":
    main()
