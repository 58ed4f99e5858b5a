"""Prints the tables of what test_models.py has recorded. `--write` puts them in the docs too."""

import argparse
import json
import re
import statistics
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "build" / "model-results"
PAGE, PLOT = ROOT / "docs" / "performance.md", ROOT / "docs" / "performance.svg"
FORMAT_VERSION = 1

TITLES = {
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNetV2",
    "minilm": "MiniLM",
    "ppocr_detection": "PP-OCRv4 detection",
    "ppocr_recognition": "PP-OCRv4 recognition",
}
RUNTIMES = {"oarlock": "Oarlock", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def record(setting, model, threads, figures):
    """A file for each case, so that a part of the benchmarks can be run again."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"version": FORMAT_VERSION, **figures})
    (RESULTS / f"{setting}-{model}-{threads}.json").write_text(text)


def recorded(setting):
    """The figures by model and threads."""
    files = {(m, t): RESULTS / f"{setting}-{m}-{t}.json" for t in (1, 2) for m in TITLES}
    found = {case: json.loads(file.read_text()) for case, file in files.items() if file.exists()}
    return {case: x for case, x in found.items() if x["version"] == FORMAT_VERSION}


def ratio(figures):
    return figures["oarlock"] / min(figures["onnxruntime"], figures["openvino"])


def ms(seconds):
    return f"{seconds * 1e3:.1f}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def latencies(results):
    has_peak = all("flops" in x for x in results.values())
    head = ["model", "threads", *(f"{name}, ms" for name in RUNTIMES.values()), "ratio"]
    rows = []
    for (model, threads), x in results.items():
        rows.append(
            [TITLES[model], threads, *(ms(x[name]) for name in RUNTIMES), f"{ratio(x):.2f}"]
        )
        if has_peak:
            rows[-1] += [f"{x['flops'] / 1e9:.2f}", f"{x['flops'] / x['oarlock'] / x['peak']:.0%}"]
    mean = statistics.geometric_mean(map(ratio, results.values()))
    rows.append(["geometric mean", *[""] * 4, f"**{mean:.2f}**", *[""] * 2 * has_peak])
    return table(head + ["GFLOP", "share of peak"] * has_peak, rows)


def beside_paddle(results):
    rows = [
        [TITLES[m], threads, ms(x["oarlock"]), ms(x["paddle"]), f"{x['oarlock'] / x['paddle']:.2f}"]
        for (m, threads), x in results.items()
    ]
    return table(["model", "threads", "Oarlock, ms", "Paddle Inference, ms", "ratio"], rows)


def loading(results):
    def part(what, title, unit, ours):
        rows = []
        for (model, _), x in results.items():
            theirs = x["onnxruntime"][what]
            cells = (f"{x[k][what] * unit:.0f} ({x[k][what] / theirs:.2f})" for k in ours.values())
            rows.append([TITLES[model], *cells, f"{theirs * unit:.0f}"])
        return table([title, *ours, "ONNX Runtime"], rows)

    every = {"later load": "later", "first load": "first", "without the cache": "uncached"}
    return "\n\n".join(
        [
            part("load", "load, ms", 1e3, every),
            part("first_run", "first run, ms", 1e3, {"Oarlock": "later"}),
            part("peak_mib", "peak memory, MiB", 1, {k: every[k] for k in list(every)[:2]}),
        ]
    )


def plot(results):
    """A bar for each runtime's latency, over that of the faster peer."""
    colours = dict(zip(RUNTIMES, ("#1f6fb2", "#a9b0b8", "#d9a05b"), strict=True))
    left, panel, top, step, bar = 140, 300, 58, 46, 12
    bottom = top + step * len(TITLES)
    longest = max(x[k] / x["oarlock"] * ratio(x) for x in results.values() for k in RUNTIMES)
    unit = (panel - 60) / longest

    def text(x, y, words, more=""):
        return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{words}</text>'

    def box(x, y, width, height, colour):
        return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'

    width, height = left + 2 * panel, bottom + 20
    parts = [box(0, 0, width, height, "#fff")]
    for i, (name, title) in enumerate(RUNTIMES.items()):
        parts += [
            box(left + 120 * i, 8, bar, bar, colours[name]),
            text(left + 120 * i + 17, 18, title),
        ]
    for row, title in enumerate(TITLES.values()):
        parts.append(text(left - 8, top + row * step + 22, title, ' text-anchor="end"'))
    for threads, title in ((1, "1 thread"), (2, "2 threads")):
        x = left + (threads - 1) * panel
        parts.append(text(x, top - 10, f"{title}, ms (shorter is faster)", ' font-weight="bold"'))
        parts.append(box(round(x + unit), top - 3, 1, bottom - top, "#ccc"))
        parts.append(
            text(x + unit, bottom + 10, "the faster peer", ' text-anchor="middle" fill="#666"')
        )
    for (model, threads), figures in results.items():
        for i, name in enumerate(RUNTIMES):
            x, y = left + (threads - 1) * panel, top + list(TITLES).index(model) * step + i * bar
            length = unit * figures[name] / figures["oarlock"] * ratio(figures)
            parts.append(box(x, y, length, bar - 1, colours[name]))
            parts.append(
                text(x + max(length, unit) + 5, y + 9.5, ms(figures[name]), ' font-size="10"')
            )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="11.5">', *parts, "</svg>\n"])


SECTIONS = {
    **dict.fromkeys(("untuned", "tuned", "batch8", "avx2"), latencies),
    "paddle": beside_paddle,
    "loading": loading,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"update {PAGE.name} and its plot")
    write, page = parser.parse_args().write, PAGE.read_text()
    for setting, render in SECTIONS.items():
        if results := recorded(setting):
            tables = render(results)
            print(f"{setting}\n\n{tables}\n")
            start, end = f"<!-- {setting} -->\n", "<!-- end -->"
            page = re.sub(f"(?s){start}.*?{end}", f"{start}\n{tables}\n\n{end}", page)
    if write:
        PAGE.write_text(page)
        if results := recorded("untuned"):
            PLOT.write_text(plot(results))


if __name__ == "__main__":
    main()
