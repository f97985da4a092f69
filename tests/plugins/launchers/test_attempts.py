import cluster_recipe
from forked import Command, finish


def test_the_nvls_fault_restarts_the_run_once_with_nvls_off(site, matches_local):
    for name in ("nvls", "nvls-for-ever"):
        (site.switches / name).touch()
    train = ("train", site.recipe, *site.overrides, "launcher.devices=2")
    output = finish(*train, expect=1).output
    assert output.count("Restarting once with NCCL_NVLS_ENABLE=0") == 1
    assert output.rindex("unhandled cuda error") < output.rindex("Diagnosis: NVLink SHARP")
    assert cluster_recipe.NVLS_LINE in output
    assert not list(site.switches.glob("rank-*")), "it failed before the weights were loaded"

    (site.switches / "nvls-for-ever").unlink()
    assert "Restarting once with NCCL_NVLS_ENABLE=0" in finish(*train).output
    matches_local(site.run)


def test_an_earlier_attempts_log_is_not_diagnosed(site):
    site.run.logs.mkdir(parents=True)
    (site.run.logs / "nccl-gpu-7-41.log").write_text(cluster_recipe.NVLS_LINE)
    (site.switches / "crash").touch()
    output = finish("train", site.recipe, *site.overrides, "launcher.devices=2", expect=1).output
    assert "a cosmic ray" in output and "Diagnosis" not in output


def test_logs_follows_a_local_run_until_cancel_stops_it(site):
    (site.switches / "pause").touch()
    with Command("train", site.recipe, *site.overrides) as train:
        train.until((site.switches / "paused").exists)
        with Command("logs", site.run.path) as logs:
            logs.until(lambda: "step 0/10" in logs.output)
            stopped = "State: stopped. Stopped by SIGTERM at step 5."
            assert finish("cancel", site.run.path).last_line == stopped
            assert (train.wait(), logs.wait()) == (143, 0)
            assert "The same command resumes" in logs.output
    assert "Nothing to cancel" in finish("cancel", site.run.path).output
    assert "rank 3 has no log" in finish("logs", site.run.path, "--rank=3", expect=2).output
