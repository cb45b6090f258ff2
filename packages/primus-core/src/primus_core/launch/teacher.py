"""Whether `distill.teacher` fits the run, judged before its weights are downloaded."""

from primus_core.backends.layers import check_layer_layout
from primus_core.config.experiment import Experiment, Parallel
from primus_core.config.layout import check_model_splits
from primus_core.data.tokenizer import Tokenizer, load_tokenizer
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.loading.stages import is_run
from primus_core.model.adapter_source import base_of
from primus_core.model.hub import fetch
from primus_core.model.teacher import teacher_model

_KEY = "distill.teacher"


def check_teacher(experiment: Experiment, tokenizer: Tokenizer | None) -> None:
    """`tokenizer` is None for token files."""
    assert experiment.distill
    source, parallel, vocab = experiment.distill.teacher, experiment.parallel, experiment.model.vocab_size
    if is_run(source):
        way = f"primus export {shown(source)} --to FOLDER, with --merge for a LoRA run"
        raise experiment.error(
            f"this is a run, which may yet remove its checkpoints. Name its export ({way}).", _KEY
        )
    try:
        if base_of(source):
            raise ConfigError(
                "this is a LoRA adapter. Name its merge with the base (primus export RUN --merge)."
            )
        teacher = teacher_model(source)
    except ConfigError as error:
        raise experiment.error(str(error), _KEY) from error
    # Sizes of one family are often padded differently. The teacher's further rows are left out of its softmax.
    if teacher.vocab_size < vocab:
        problem = f"this model has {teacher.vocab_size:,} tokens, and the student {vocab:,}"
        raise experiment.error(f"{problem}. A teacher needs the student's vocabulary.", _KEY)
    if experiment.distill.teacher_precision and teacher.moe:
        problem = "this teacher has routed experts, which cannot be held in FP8. Leave it out."
        raise experiment.error(problem, "distill.teacher_precision")
    if tokenizer and fetch(source, "tokenizer.json", required=False):
        _check_tokens(experiment, tokenizer, load_tokenizer(source))
    split = Parallel(tensor=parallel.tensor, context=parallel.context)
    alone = experiment.model_copy(update={"model": teacher, "parallel": split})
    try:
        check_model_splits(alone)
        check_layer_layout(alone)
    except ConfigError as error:
        raise ConfigError(f"{error} This is about {_KEY}: the teacher is split as the student is.") from error


def _check_tokens(experiment: Experiment, ours: Tokenizer, theirs: Tokenizer) -> None:
    """Added tokens may differ, as a chat model names some that its base keeps in reserve."""
    own, teachers = ours.backend(), theirs.backend()
    added = own.get_added_tokens_decoder().keys()
    for token, number in sorted(own.get_vocab().items(), key=lambda entry: entry[1]):
        if number not in added and (other := teachers.id_to_token(number)) != token:
            problem = (
                f"it has another vocabulary: token {number} is {other!r}, and {token!r} in data.tokenizer"
            )
            raise experiment.error(f"{problem}. Choose a teacher with the same tokenizer.", _KEY)
