"""The texts that the docstrings of the estimators that train share, and putting those together."""

from __future__ import annotations

import inspect
import re
import textwrap

_TRAINING = """epochs : int or "auto", default="auto"
        The number of passes over the training data. "auto" depends on its size and on the model.
    max_time : float, optional
        A time limit for all of ``fit``, in seconds. Training is shortened to end within it. Time
        to spare goes to whatever is "auto": more epochs, fine-tuning, or another network. A timed
        run is not reproducible.
    batch_size : int or "auto", default="auto"
        The number of samples in a batch, over all devices together.
    lr, weight_decay : float or "auto", default="auto"
        The peak learning rate, and the weight decay. Biases and normalisation layers do not decay.
    optimizer : {"auto", "adamw", "adam", "sgd", "muon"}, dict or callable, default="auto"
        A dict has a ``name`` and a ``momentum``. A callable gets the parameters, and ``lr`` and
        ``weight_decay`` if you set them.
    schedule : {"auto", "linear", "cosine", "constant"}, dict or callable, default="auto"
        The learning rate schedule. "linear" and "cosine" warm up for 10% of the run and decay to
        0. A dict has a ``name`` and any of ``warm_up`` and ``hold`` (the fractions of the run at
        which warm-up ends and decay begins) and ``start`` and ``final`` (fractions of ``lr``). A
        callable gets the optimizer and returns a torch scheduler, which is stepped each epoch, or
        each step if the callable takes ``total_steps``.
    grad_clip : float, optional
        Gradient clipping: the largest norm of the gradient.
    accumulate : int, default=1
        Gradient accumulation: the number of batches in one optimizer step.
    layout : {"auto", "NHW", "NHWC", "NCHW"}, default="auto"
        The axes of image arrays. "auto" takes the smaller of axes 1 and 3 as the channels.
    on_error : {"raise", "skip"}, default="raise"
        What ``fit`` does about unreadable images, also those that go bad during the run.
        Prediction always raises.
    memory_limit : float, default=2048
        MiB for decoded images and frozen features. A larger set streams from its files.
    workers : int or "auto", default="auto"
        The number of processes that read images when a data set does not fit ``memory_limit``.
    validation_fraction : float, optional
        The fraction of the samples to hold out and score after each epoch.
    early_stopping : bool, default=False
        Stop after ``patience`` epochs without a better validation score, and restore the best
        weights. Without other validation data, 10% of the samples are held out.
    patience : int, default=5
        The number of epochs that ``early_stopping`` waits for a better score.
    callbacks : list, optional
        :class:`Callback` objects, or functions called with the run after each epoch.
    checkpoint_dir : path, optional
        A folder for the checkpoints ``last``, ``previous`` and ``best``, written after each epoch.
        Very short epochs share a checkpoint, so that writing takes under 5% of the time.
    checkpoint_every : float or None, default=300
        The most seconds between checkpoints, also within an epoch. 0 saves every step.
    resume : bool, default=False
        Continue the run in ``checkpoint_dir``, or start if there is none.
    warm_start : bool, default=False
        Make ``fit`` continue from the fitted weights and optimizer state.
    device : str, int, torch.device or list, default="auto"
        "auto" picks CUDA, MPS or the CPU. A list, such as ``[0, 1]`` or ``["cpu", "cpu"]``, trains
        in one process for each entry, and predicts on the first.
    precision : {"auto", "float32", "float64", "bfloat16", "float16", "int8"}, default="auto"
        "auto" trains in bfloat16 where the hardware has it and it pays, and predicts in float32.
        "int8" quantises the frozen linear layers on an x86 CPU, and is float32 otherwise.
    memory : path or joblib.Memory, optional
        A folder that keeps a frozen backbone's features of each image, for any later ``fit`` or
        prediction by any estimator or process. ``load`` does not restore it.
    disk_limit : float, default=10240
        MiB for the features in ``memory``, of which the oldest go first. Also the most for a
        temporary file of the feature maps that ``memory_limit`` has no room for.
    compile : bool, default=False
        Train through ``torch.compile``; on a GPU, with CUDA graphs. It pays only in long runs.
    random_state : int or RandomState, optional
        The seed of all randomness. The global random generators are not changed.
    verbose : int, default=1
        0 prints nothing. 1 shows the progress of ``fit`` and of long predictions, and 2 also keeps
        a line for each epoch."""

_TEACHER = """teacher : "auto" or estimator, optional
        Labels the samples whose y is ``None``, which are otherwise left out; a video among them
        gives its frames. "auto" is the default model. An estimator is cloned and fitted on the
        labelled samples that are not held out, unless it is a ``FrozenEstimator``."""

_ATTRIBUTES = """model_ : torch.nn.Module
        The trained network, in evaluation mode.
    history_ : list of dict
        One row for each epoch: ``epoch``, ``loss``, ``lr``; with validation, ``val_loss`` and
        ``val_score``.
    n_iter_ : int
        Epochs trained.
    best_epoch_, best_score_ : int, and float or None
        The best epoch of the last run, counted from 1, and its validation score.
    input_shape_ : tuple of int
        What the network takes: (features,) or (channels, height, width).
    n_features_in_, feature_names_in_ : int, ndarray
        As in scikit-learn, when X has feature rows.
    epochs_, batch_size_, lr_, weight_decay_, optimizer_, schedule_, augment_ : various
        What each of these parameters was resolved to.
    head_epochs_ : int
        The first of the epochs, in which the head trained alone before DINOv2 did; or else 0.
    image_size_, freeze_, pretrained_, device_, precision_, seed_ : various
        Likewise; ``seed_`` as ``random_state`` repeats the run."""

_COMMON = (  # what most users set, in the order shown
    *("model", "epochs", "max_time", "image_size", "conf", "iou", "metric", "max_distance"),
    *("flip_idx", "ignore_label", "class_weight", "tile_size", "pretrained", "freeze", "lr"),
    *("batch_size", "augment", "validation_fraction", "early_stopping", "patience"),
    *("checkpoint_dir", "resume", "device", "random_state", "verbose", "teacher"),
)
_HEADING = "    Parameters\n    ----------\n"


def filled(doc: str, parameters: str) -> str:
    """Put the shared texts in, and move the rarer parameters to numpydoc's "Other Parameters"."""
    # Python 3.13 strips a docstring's indentation, which the shared texts have.
    doc = textwrap.indent(inspect.cleandoc(doc), "    ").lstrip()
    doc = doc.replace("{parameters}", parameters).replace("{training}", _TRAINING)
    doc = doc.replace("{attributes}", _ATTRIBUTES).replace("{teacher}", _TEACHER)
    before, _, after = doc.partition(_HEADING)
    section, _, after = after.partition("\n\n")
    entries = {entry.split()[0].rstrip(","): entry for entry in re.split(r"\n(?= {4}\w)", section)}
    common = "\n".join(entries.pop(name) for name in _COMMON if name in entries)
    others = "\n".join(["    Other Parameters", "    ----------------", *entries.values()])
    return f"{before}{_HEADING}{common}\n\n{others}\n\n{after}"
