"""What makes a run's data teach little, said before training and in a dry run."""

from itertools import compress

from verifier.data.labels import success
from verifier.objectives import Pairwise
from verifier.runtime.console import log
from verifier.training.run.defaults import mixed_problems, most_epochs
from verifier.training.run.setup import Inputs

_MANY_EPOCHS = 100


def warn_of_data(inputs: Inputs) -> None:
    train = inputs.train
    for name, data in (("training", train), ("validation", inputs.validation)):
        if data and success(data.sampler_index.labels).mean() in (0, 1):
            log.warning(f"{name} data in which all or none are correct cannot tell right from wrong")
        elif data is train and len(train) > len(train.problems) and not mixed_problems(train):
            log.warning("no training problem has both outcomes, so knowing the problem is enough to fit the labels")
    if inputs.config.batches.balance_labels:
        drawn = inputs.sampler.steps_per_epoch * inputs.config.batches.total_batch_size
        sources = list(compress(train.by_source(), inputs.config.batches.data_weights or [1]))
        mixed, problems = sum(map(mixed_problems, sources)), sum(len(source.problems) for source in sources)
        log.info(
            f"With --balance-labels, an epoch is {drawn:,.0f} roll-outs, "
            f"from the {mixed:,} of {problems:,} problems that have both outcomes"
        )
    elif isinstance(inputs.objective, Pairwise) and inputs.objective.gives_probabilities:
        log.warning("half of each pair is correct, which pulls the values to a half: --balance-labels corrects for it")
    if (epochs := most_epochs(inputs.sampler, inputs.config.optimizer.num_steps)) > _MANY_EPOCHS:
        log.warning(f"the model will memorise the data in {epochs:,.0f} epochs: --num-epochs sets the run's length")
