"""A failing tracker and a wrong network interface each cost nothing."""

import launching
import pytest
from accelerate.tracking import GeneralTracker, TensorBoardTracker


class Failing(GeneralTracker):
    name, requires_logging_directory, tracker = "failing", False, None

    def __init__(self, at=None, error=ConnectionError):
        super().__init__()
        self.at, self.error, self.calls = at, error, []

    def _note(self, call):
        self.calls.append(call)
        if call == self.at:
            raise self.error("the service is down")

    def start(self):
        self._note("start")

    def log(self, values, step=None):
        self._note("log")

    def finish(self):
        self._note("finish")


@pytest.mark.parametrize("at", ["start", "log", "finish"])
def test_a_tracker_that_raises_costs_nothing(trainer, cli, caplog, monkeypatch, at):
    def full_disk(*_, **__):
        raise OSError("no space left")

    monkeypatch.setattr(TensorBoardTracker, at, full_disk)
    trackers = [Failing(at), Failing(at, SystemExit), Failing()]
    result = trainer(tune="head", trackers=trackers, report_to="tensorboard").train()
    assert caplog.text.count(f"tensorboard failed to {at} (no space left)") == 1
    assert caplog.text.count(f"failing failed to {at} (the service is down)") == 2
    assert trackers[2].calls == ["start", "log", "finish"] and ("finish" in trackers[0].calls) == (at != "start")
    private = result.model_folder.with_name("private")
    assert (private / "report.html").stat().st_size and len((private / "steps.jsonl").read_text().splitlines()) == 2
    assert cli("verify", result.model_folder)[0] == 0


def test_a_wrong_gloo_interface_is_named(models, parquet, tmp_path):
    flags = ["train", "--model", models["clip"], "--data", parquet, "--epsilon", 8, "--output", tmp_path / "run"]
    processes = launching.start(flags, tmp_path / "log", 2, environment={"GLOO_SOCKET_IFNAME": "nosuch0"})
    assert launching.finish(processes) == [2, 2] and not (tmp_path / "run").exists()
    for rank in range(2):
        log = (tmp_path / f"log.{rank}").read_text()
        assert "GLOO_SOCKET_IFNAME is 'nosuch0'" in log and "This machine has: lo" in log and "Traceback" not in log
