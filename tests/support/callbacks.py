"""Callbacks as a user would write them."""

import torch

from launcher import Callback


class Reader(Callback):
    """Stores every whole tensor of step 2 in the run's folder."""

    def on_start(self, training):
        self.tensors = {}

    def on_gradients(self, training):
        if training.step == 2:
            for name in training.trained_names:
                self.tensors[f"gradient/{name}"] = training.gradient(name)
                self.tensors[f"before/{name}"] = training.weight(name)

    def on_step(self, training):
        if training.step == 2:
            for name in training.names:
                self.tensors[f"model/{name}"] = training.weight(name)
            for name in training.trained_names if training.config.optimizer.has_ema else ():
                self.tensors[f"ema_model/{name}"] = training.weight(name, ema=True)

    def on_end(self, training):
        torch.save(self.tensors, training.folder / "read.pt")


class Diary(Callback):
    """Notes each call, saves at step 3, stops at step 5, and counts steps across resumes."""

    def __init__(self):
        self.steps = []

    def note(self, training, text):
        with (training.folder / "calls.txt").open("a") as file:
            file.write(f"{text}\n")

    def on_start(self, training):
        self.note(training, f"start {training.step}")

    def on_step(self, training):
        self.steps.append(training.step)
        if training.step == 3:
            training.save()
            training.log("twice/loss", torch.tensor(2 * training.metrics["loss"], dtype=float))
        if training.step == 5:
            training.stop()

    def on_evaluation(self, training):
        self.note(training, f"evaluation {training.step}")
        training.log("gap", training.metrics["val_loss"] - training.metrics["loss"])

    def on_record(self, training):
        self.note(training, f"record {training.step}")

    def on_save(self, training, checkpoint):
        assert (checkpoint / "manifest.json").exists()
        self.note(training, f"save {checkpoint.name}")

    def on_end(self, training):
        self.note(training, f"end {self.steps}")

    def state_dict(self):
        return {"steps": self.steps, "best": float("inf")}

    def load_state_dict(self, state):
        assert state["best"] == float("inf")
        self.steps = state["steps"]


class Empty(Callback):
    def on_step(self, training):
        pass


class Misspelt(Callback):
    def on_steps(self, training):
        pass


class LateGradient(Callback):
    def on_step(self, training):
        if training.step == 3:
            training.gradient(training.trained_names[0])


class UnknownTensor(Callback):
    def on_start(self, training):
        training.weight("decoder.final_layernorm.weights")


class LogsLoss(Callback):
    def on_step(self, training):
        training.log("loss", 0.0)


class NumberedState(Callback):
    def state_dict(self):
        return {"losses": {1: 2.0}}


class FailsAtEight(Callback):
    def on_step(self, training):
        if training.step == 8:
            raise RuntimeError("as planned")
