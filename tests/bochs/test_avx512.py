"""The checker and exported models on the AVX-512 targets, under Bochs. Nothing here is a timing."""

import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from bochs_machine import CPUS
from small_models import pictures, resnet, sentences, transformer

from oarlock import builder
from oarlock import runtime as rt
from oarlock.builder import cross
from oarlock.builder.targets import every_target
from oarlock.builtin_ops import catalog, families
from oarlock.checker import shards
from oarlock.checker.sandbox import emulation
from oarlock.checker.trials.campaign import Effort
from oarlock.op_registry.introspection import forward_of
from oarlock.runtime.exporting import export

HERE = Path(__file__).parent
# Counts of inputs, and no budget of seconds, so that every machine tries the same ones.
ESSENTIAL = {"scale": 0}
BRIEF = {"scale": 0, "share": (0, 7)}  # every seventh of those
THOROUGH = {"scale": 0.1}  # all of those, and a tenth of the whole sweep


class EmulatedX86(cross.Platform):
    """x86-64 as a foreign platform, whose calls the checker hands to an emulator."""

    is_host = False


@pytest.fixture
def check(bochs, monkeypatch):
    """The checker's report on a recipe's builds for AVX-512."""
    platform = EmulatedX86("x86_64-bochs", "x86_64", ("avx512",))
    *launcher, address = bochs("avx512vnni")
    # The checker's stream is descriptor 3. These words are compiled into a library, which the cache
    # can keep since the machine's address is not among them.
    script = 'exec "$1" "$2" "$3" "$BOCHS_ADDRESS" "$4" "$5" <&3 >&3'
    monkeypatch.setenv("BOCHS_ADDRESS", address)
    monkeypatch.setenv("CXX_x86_64_bochs", builder.compiler_command()[0])
    monkeypatch.setattr(cross, "PLATFORMS", (*cross.PLATFORMS, platform))
    monkeypatch.setattr(cross, "emulator", lambda *_: ["/bin/sh", "-c", script, "sh", *launcher])

    def run(recipe, effort, references=None):
        library = emulation.open_for(recipe, platform.triple)
        effort = Effort(0, sanitizers=False, **effort)
        ops = [op for op in library if not forward_of(op)]
        chosen = [shards.Shard(op, (references or {}).get(op.__name__), effort) for op in ops]
        return shards.conclude(chosen, list(shards.run_shards(chosen)))

    return run


def check_family(check, family, effort):
    recipe = families.recipe_of(family)
    report = check(recipe, effort)
    assert report.passed, str(report)
    ops = {entry.name for entry in catalog.entries().values() if entry.family == family}
    ops |= {f"{name}_grad" for name in ops & catalog.gradients().keys()}
    ran = {(x.op, x.variant.partition("@")[2]) for x in report.coverage if x.passed}
    assert ran == {(op, target) for op in ops for target in every_target(recipe, ["avx512"])}


def check_planted_bugs(check):
    references = {"twice": lambda x: 2 * x, "square": lambda x: x.astype(np.int32) ** 2}
    report = check(builder.make_recipe(HERE / "planted.cc"), ESSENTIAL, references)
    assert {(x.op, x.variant, x.kind) for x in report.failures} == {
        ("twice", "reads_too_much@avx512", "out-of-bounds"),
        ("twice", "reads_too_much@avx512vnni", "out-of-bounds"),
        ("square", "default@avx512vnni", "value"),
    }, str(report)
    passed = {(x.op, x.variant) for x in report.coverage if x.passed}
    assert {("twice", "right@avx512"), ("square", "default@avx512")} <= passed


def check_a_blocked_program_fails(launcher):
    words = [*launcher, "/bin/sleep", "1000"]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert done.returncode == 1 and b"asleep or deadlocked" in done.stderr


# One test, so that no two workers of pytest-xdist each boot a machine for it.
def test_planted_bugs_are_caught_and_a_few_families_pass(check, bochs):
    check_a_blocked_program_fails(bochs("avx512vnni"))
    check_planted_bugs(check)
    check_family(check, "softmax", ESSENTIAL)
    check_family(check, "quantized_products", BRIEF)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", catalog.families())
def test_a_family_passes_the_checker(check, family):
    check_family(check, family, THOROUGH)


MODELS = {
    "transformer": (transformer, sentences(2, 19), 1e-4),
    "resnet": (resnet, pictures(2, 37), 1e-4),
    # A float that differs in its last bit may round to the next byte.
    "8-bit resnet": (lambda: rt.quantize(resnet(), [pictures(4, 32)]), pictures(2, 37), 1e-2),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_an_exported_model_takes_the_best_target_of_each_cpu(bochs, name, tmp_path):
    make, feeds, tolerance = MODELS[name]
    graph = make()
    [expected] = rt.Predictor(graph).run(feeds).values()
    exported = export(graph, tmp_path)
    bench = [tmp_path / "bin/oarlock-bench", tmp_path / "model.oarlock", "--save", tmp_path]
    bench += ["--runs=1", "--warmup=0", "--profile", "--json"]
    for label, x in feeds.items():
        np.save(tmp_path / f"{label}.npy", x)
        bench += ["--input", f"{label}={tmp_path}/{label}.npy"]
    for target in CPUS:
        report = json.loads(output_of(*bochs(target), *bench))
        assert report["target"] == target
        taken = {node["variant"].partition("@")[2] for node in report["profile"]} - {""}
        assert taken == {"avx512", target} & set(exported.targets)
        got = np.load(io.BytesIO(output_of(*bochs(target), "/bin/cat", tmp_path / "0.npy")))
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def output_of(*words):
    return subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True
    ).stdout
