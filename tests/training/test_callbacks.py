"""Callbacks see released values only, and cannot lower the stated ε."""

import dataclasses

import pytest
import tiny
import torch
from transformers import EarlyStoppingCallback, PrinterCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.release.verify import verify


@pytest.fixture
def build(models, rows, tmp_path):
    def trainer(*callbacks, name="run", train=rows, **settings):
        settings = {"epsilon": 4, "steps": 4, "batch_size": 12, "declared_units": 32} | settings
        config = DPConfig(output=tmp_path / name, **settings)
        return DPTrainer(models["siglip"], config, train, tiny.dataset(6, 100), callbacks=callbacks)

    return trainer


class Recorder(TrainerCallback):
    def __init__(self):
        self.calls = []

    def __getattribute__(self, event):
        def record(args, state, control, model, processing_class, optimizer, **details):
            assert all(tensor.grad is None for tensor in model.parameters())
            self.calls.append((event, dataclasses.asdict(state), details))

        return record if event.startswith("on_") else super().__getattribute__(event)


class Asking(TrainerCallback):
    def __init__(self, wish, step):
        self.wish, self.step = wish, step

    def on_step_end(self, args, state, control, **details):
        if state.global_step == self.step:
            setattr(control, self.wish, True)


def test_events_come_in_the_order_of_a_transformers_trainer(build, capsys):
    result = build(seen := Recorder(), PrinterCallback, steps=2, eval_public=True).train()
    each_step = ["on_step_begin", "on_step_end", "on_log", "on_save"]
    assert [event for event, _, _ in seen.calls] == [
        *("on_init_end", "on_train_begin", *each_step * 2, "on_evaluate", "on_train_end")
    ]
    first, last = (details["logs"] for event, _, details in seen.calls if event == "on_log")
    assert 0 < first["epsilon"] < last["epsilon"] == result.epsilon and last["step"] == 2
    assert seen.calls[-2][2] == {"metrics": result.tuned} and seen.calls[-1][1]["max_steps"] == 2
    assert "learning_rate" in capsys.readouterr().out


@pytest.mark.parametrize("settings", [{}, {"selective_release": True, "batch_size": 4}, {"method": "anchored"}])
def test_all_that_a_callback_is_told_is_the_same_for_other_data(build, settings):
    """The weights aside, which are released."""
    told = []
    for size in (32, 21):
        build(seen := Recorder(), name=str(size), train=tiny.dataset(size, size), **settings).train()
        told.append(seen.calls)
    assert told[0] == told[1] and "on_evaluate" not in [event for event, _, _ in told[0]]


def test_before_the_count_is_released_a_callback_sees_no_plan(build):
    class Prying(TrainerCallback):
        def on_init_end(self, args, state, control, optimizer, **details):
            assert optimizer is None  # its floor follows from the number of units

    build(seen := Recorder(), Prying, declared_units=None, steps=None, epochs=3)
    assert [(event, state["max_steps"]) for event, state, _ in seen.calls] == [("on_init_end", 0)]


@pytest.mark.parametrize("method", ["gcl", "anchored"])
def test_a_run_that_a_callback_stops_is_charged_in_full_and_stays_finished(build, method):
    seen, whole = Recorder(), build(name="whole", method=method).train()
    stopped = build(Asking("should_training_stop", 2), seen, method=method).train()
    assert seen.calls[-1][0] == "on_train_end" and seen.calls[-1][1]["global_step"] == 2
    any_refit = {"calibration": None}  # it follows the weights
    assert stopped.privacy | any_refit == whole.privacy | any_refit
    assert stopped.steps_lost == 0 and verify(stopped.model_folder)
    assert build(again := Recorder(), method=method, resume=True).train().privacy == stopped.privacy
    assert "on_step_begin" not in [event for event, _, _ in again.calls]


def test_a_callback_may_ask_for_a_checkpoint(build):
    build(Asking("should_save", 2), seen := Recorder(), tune="full").train()
    assert [state["global_step"] for event, state, _ in seen.calls if event == "on_save"] == [2, 4]


@pytest.mark.parametrize(("error", "raised"), [(KeyError, KeyError), (FileNotFoundError, UserError)])
@pytest.mark.parametrize("event", ["on_step_begin", "on_step_end", "on_log"])
def test_a_callback_that_fails_loses_no_step(build, event, error, raised):
    def fail(self, args, state, control, **details):
        if state.global_step == 2:
            raise error("its own fault")

    with pytest.raises(raised, match="its own fault"):
        build(type("Faulty", (TrainerCallback,), {event: fail}), tune="full").train()
    assert build(tune="full", resume=True).train().steps_lost == 0


@pytest.mark.parametrize("event", ["on_train_begin", "on_step_begin", "on_step_end"])
def test_training_mode_that_a_callback_leaves_reaches_no_sketch_step_or_score(models, rows, tmp_path, event):
    def meddle(self, args, state, control, model, **details):
        model.vision_model.train()

    config = DPConfig(output=tmp_path, epsilon=4, steps=2, method="anchored", tune="lora", freeze="text")
    config = config if event != "on_train_begin" else dataclasses.replace(config, freeze="image")
    callbacks = [type("Meddling", (TrainerCallback,), {event: meddle})]
    run = DPTrainer(models["align"], config, rows, tiny.dataset(6, 100), callbacks=callbacks)
    before = tiny.flat(run.model.buffers())
    run.train()
    assert torch.equal(tiny.flat(run.model.buffers()), before)


@pytest.mark.parametrize(
    ("callback", "named"),
    [
        (print, "must be a transformers.TrainerCallback"),
        (EarlyStoppingCallback(), "private score"),
        (TensorBoardCallback, "report_to"),
    ],
)
def test_a_callback_that_cannot_be_served_is_refused(build, callback, named):
    with pytest.raises(UserError, match=named):
        build(callback)
