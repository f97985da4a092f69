"""The kit finds each deliberate fault and names its cause, and every built-in passes."""

import pytest

import broken_plugins as broken
import tiny
from treadle import Config, Job, Refused, conf
from treadle.testing import Trial, check_plugin, plugins_of
from treadle_tools.conformance.kit import checks_of
from warm_shell import hide_slurm

KINDS = {
    "model": broken.BrokenModel,
    "dataset": broken.BrokenDataset,
    "tokenizer": broken.BrokenTokenizer,
    "objective": broken.BrokenObjective,
    "optimizer": broken.BrokenOptimizer,
    "callback": broken.BrokenCallback,
    "task": broken.BrokenTask,
}
FAULTS = [
    ("model", "future", "is causal", "sees the future"),
    ("model", "buffer", "initializes every tensor", "leaves 'scale' unset"),
    ("model", "integer buffer", "initializes every tensor", "leaves 'order' unset"),
    ("model", "plain tensor", "initializes every tensor", "'table' is a plain tensor"),
    ("model", "global init", "initializes every tensor", "global generator"),
    ("model", "unused", "gives every parameter a gradient", "spare.weight"),
    ("model", "tie", "keeps its ties", "'head.weight' is 'embedding.weight'"),
    ("model", "batch loss", "keeps sequences apart", "'balance' depends on the others"),
    ("model", "bf16", "runs in bf16", "no autocast"),
    ("model", "counter", "resumes exactly", "state that the checkpoint doesn't hold"),
    ("model", "logits", "declares its outputs", "not logits"),
    ("model", "running mean", "matches one process under fsdp2", "mean is off by"),
    ("model", "tp", "matches one process under tp", "TP plan"),
    ("model", "cp", "matches one process under cp", "tokens meet only in"),
    ("dataset", broken.ShuffledDocuments, "prepares alike each time", "global generator"),
    ("dataset", broken.DocumentsInASet, "is the same in another process", "order of a set"),
    ("dataset", "global rng", "samples are deterministic", "global random generator"),
    ("dataset", "cursor", "samples are independent of layout", "were read before it"),
    ("dataset", "ids", "samples fit the window and vocabulary", "outside the vocabulary"),
    ("dataset", broken.MisdealingBlend, "deals as it opens", "a branch would repeat samples"),
    ("dataset", "leak", "splits are disjoint", "in the train split too"),
    ("filter", broken.RememberingFilter, "answers from the text alone", "subclass DuplicateFilter"),
    ("filter", broken.WordyFilter, "takes any text", "ZeroDivisionError"),
    ("tokenizer", "lossy", "round trips", "lossless = False"),
    ("tokenizer", "special", "special tokens stay text", "'</s>'"),
    ("tokenizer", "fingerprint", "is the same in another process", "fingerprint is not stable"),
    ("objective", "global rng", "uses only the given randomness", "global generator"),
    ("objective", "mean", "sums its loss", "not a mean"),
    ("optimizer", "no clip", "clips", "Update.divisor"),
    ("optimizer", "no skip", "skips a bad step", "Update.skip"),
    ("optimizer", "forgets", "resumes exactly", "state that the checkpoint doesn't hold"),
    ("optimizer", "local norm", "matches one process under fsdp2", "only a piece"),
    ("schedule", broken.CountingSchedule, "is a pure function", "earlier calls"),
    ("strategy", broken.AveragingStrategy, "matches single", "must be summed"),
    ("callback", "forgets", "resumes exactly", "`self.seen` ends as 3, not 6"),
    ("callback", "resets", "resumes exactly", "callbacks/trial/seen is 3, not 6"),
    ("callback", "local norm", "matches one process under fsdp2", "only a piece"),
    ("callback", broken.MisspeltHook, "passes preflight", "Did you mean 'on_step_end'"),
    ("callback", broken.NeverLoads, "passes preflight", "no 'load_state_dict'"),
    ("callback", broken.VersionAsText, "passes preflight", "a whole number, not '1'"),
    ("task", "undeclared", "declares its metrics", "gives ['nats']"),
    ("task", "global rng", "scores alike each time", "global random generator"),
    ("task", "drops", "has the same items for each model", "can't be paired"),
    ("task", "set", "asks the same in another process", "ranks would ask different things"),
    ("launcher", broken.CheerfulLauncher, "reports a failed rank", "returned 0"),
]


def only(kind, subject, *checks):
    """The kit, without the checks that would only take time."""
    skip = {name: "not asked for" for name in list(checks_of(kind))[1:] if name not in checks}
    return check_plugin(Trial(subject, skip=skip))


@pytest.mark.parametrize(("kind", "fault", "check", "cause"), FAULTS)
def test_a_fault_is_found_and_named(kind, fault, check, cause):
    subject = conf(KINDS[kind])(fault=fault) if isinstance(fault, str) else conf(fault)()
    report = only(kind, subject, check)
    assert [failure.check for failure in report.failures] == [check]
    assert cause in report.failures[0].message
    with pytest.raises(AssertionError, match=check):
        report.require()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "callback"])
def test_without_its_fault_it_passes_the_same_checks(kind):
    # The built-ins are the controls for the checks that train, except for this model's TP plan.
    checks = [check for own, _, check, _ in FAULTS if own == kind]
    checks = [check for check in checks if not check.endswith(("exactly", "fsdp2", "cp"))]
    report = only(kind, conf(KINDS[kind])(fault="none"), *checks)
    report.require()
    passed = {result.check for result in report.results if result.outcome == "passed"}
    assert passed >= set(checks) - {"keeps its ties", "deals as it opens"}


@pytest.mark.parametrize(
    ("kind", "plugin", "check", "cause"),
    [
        ("model", broken.LostValues, "initializes every tensor", "'layer_scale' starts at 1"),
        ("dataset", broken.DocumentsWithALicence, "splits are disjoint", "such as 'Permission"),
        ("callback", broken.UnsavedBest, "resumes exactly", "`self.best` changes"),
    ],
)
def test_what_may_be_meant_is_a_warning(kind, plugin, check, cause):
    (result,) = [r for r in only(kind, conf(plugin)(), check).results if r.check == check]
    assert result.outcome == "warning" and cause in result.message


@pytest.mark.parametrize(
    ("changes", "overrides", "words"),
    [
        ({"callbacks": {"x": conf(broken.NoDataclass)()}}, ["callbacks.x.every=2"], "@dataclass"),
        ({}, ["run.stages=prepare,train,export"], "export.*Try: run.stages=prepare,train$"),
        ({}, ["strategy=fsdp2", "launcher.devices=2"], "scalar parameter 'gain'"),
    ],
)
def test_preflight_refuses_what_a_plugin_cannot_do(changes, overrides, words):
    recipe = tiny.recipe.replace(model=conf(broken.BrokenModel)(fault="scalar"), **changes)
    with pytest.raises(Refused, match=words):
        Job(Config.resolve(recipe, overrides)).check()


def test_checks_follow_what_a_plugin_declares():
    report = only("tokenizer", conf(broken.BrokenTokenizer)(fault="uncased"), "round trips")
    assert not report.failures
    assert "skipped round trips: its codec says that it isn't lossless." in str(report)


def test_a_misspelt_skip_is_refused():
    with pytest.raises(Refused, match="Did you mean 'trains'"):
        check_plugin(Trial(conf(broken.CountingSchedule)(), skip={"train": "why"}))


@pytest.mark.parametrize("plugin", plugins_of("treadle"))
def test_a_built_in_passes(plugin, tmp_path, monkeypatch):
    hide_slurm(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    report = check_plugin(plugin)
    report.require()
    assert not [result for result in report.results if result.outcome == "warning"]
